//! Generates the placeholders that the guest holds instead of secrets. A placeholder has its secret's format, so it
//! passes a client's validation of a token.

use std::io;

use rustix::rand::{GetRandomFlags, getrandom};

/// The well-known token prefixes that a placeholder keeps. Each is listed before any shorter one that it begins with.
///
/// They reveal only the kind of token. Guessing at other prefixes could reveal the first word of a passphrase.
const PUBLIC_PREFIXES: &str = "sk-ant-api03- sk-ant-oat01- sk-ant- sk-proj- sk-or-v1- sk- sk_live_ sk_test_ rk_live_ \
    ghp_ gho_ ghs_ ghu_ ghr_ github_pat_ glpat- npm_ pypi- rubygems_ hf_ gsk_ xai- xoxb- xoxp- dckr_pat_ AIza eyJ";
/// The characters that a placeholder keeps in their positions.
const SEPARATORS: &str = "-_.:= ";
/// The fewest random characters that a placeholder needs in order to keep a prefix or separators. With fewer, it could
/// be confused with other text, or even equal the value.
const MIN_RANDOM_CHARACTERS: usize = 6;

/// Generates a random text with the length, known prefix, separators and alphabet of `value`, which must be ASCII.
pub fn placeholder_for(value: &str) -> io::Result<String> {
    let prefix =
        PUBLIC_PREFIXES.split(' ').find(|prefix| value.strip_prefix(prefix).is_some_and(has_enough_to_randomise));
    let (prefix, rest) = value.split_at(prefix.map_or(0, str::len));
    let alphabet = alphabet_of(rest);
    let keeps_separators = has_enough_to_randomise(rest);
    loop {
        let mut placeholder = prefix.to_owned();
        for character in rest.chars() {
            let is_kept = keeps_separators && SEPARATORS.contains(character);
            placeholder.push(if is_kept { character } else { random_character(&alphabet)? });
        }
        if placeholder != value || value.is_empty() {
            return Ok(placeholder);
        }
    }
}

/// Whether `text` has at least [`MIN_RANDOM_CHARACTERS`] besides its separators.
fn has_enough_to_randomise(text: &str) -> bool {
    text.chars().filter(|character| !SEPARATORS.contains(*character)).count() >= MIN_RANDOM_CHARACTERS
}

/// Returns every character of the classes that `text` uses: digits, lower case and upper case, the last two as
/// hex if possible.
///
/// There is one alphabet for the whole text. Keeping the class of each position would reveal much about the value.
fn alphabet_of(text: &str) -> Vec<char> {
    let is_hex = text.chars().filter(char::is_ascii_alphabetic).all(|letter| letter.is_ascii_hexdigit());
    let classes = if is_hex { ['0'..='9', 'a'..='f', 'A'..='F'] } else { ['0'..='9', 'a'..='z', 'A'..='Z'] };
    let used = classes.into_iter().filter(|class| text.chars().any(|character| class.contains(&character)));
    let alphabet: Vec<_> = used.flatten().collect();
    if alphabet.is_empty() { ('a'..='z').collect() } else { alphabet }
}

fn random_character(alphabet: &[char]) -> io::Result<char> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(alphabet[usize::from_ne_bytes(bytes) % alphabet.len()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_placeholder_keeps_the_format_of_its_value_but_not_the_content() {
        let shape = |text: &str| text.replace(|character: char| character.is_ascii_alphanumeric(), "x");
        for (value, prefix, alphabet) in [
            ("ghp_Zy1madeUpmadeUpmadeUpmadeUp", "ghp_", char::is_ascii_alphanumeric as fn(&char) -> bool),
            ("0f3a5c7e-1111-4222-8333-abcdefabcdef", "", char::is_ascii_hexdigit),
            ("correctly-horse-battery-staple", "", char::is_ascii_lowercase),
        ] {
            let placeholder = placeholder_for(value).unwrap();
            assert_ne!(placeholder, placeholder_for(value).unwrap());
            assert_eq!(shape(&placeholder), shape(value));
            assert!(placeholder.starts_with(prefix), "{placeholder}");
            assert!(
                placeholder[prefix.len()..].chars().all(|character| character == '-' || alphabet(&character)),
                "{placeholder}"
            );
            assert_ne!(placeholder[prefix.len()..][..8], value[prefix.len()..][..8]);
        }
    }

    #[test]
    fn a_value_that_has_only_separators_gets_letters() {
        assert!(placeholder_for("-_-_-_-_").unwrap().chars().all(|character| character.is_ascii_lowercase()));
    }
}
