//! Stand-ins for secrets, which pass a client's check of a token's form.

use std::io;

use rustix::rand::{GetRandomFlags, getrandom};

/// Starts that only tell a token's kind, each before any shorter one that it begins with. A guess at others could give
/// away the first word of a passphrase.
const PUBLIC_PREFIXES: &str = "sk-ant-api03- sk-ant-oat01- sk-ant- sk-proj- sk-or-v1- sk- sk_live_ sk_test_ rk_live_ \
    ghp_ gho_ ghs_ ghu_ ghr_ github_pat_ glpat- npm_ pypi- rubygems_ hf_ gsk_ xai- xoxb- xoxp- dckr_pat_ AIza eyJ";
const SEPARATORS: &str = "-_.:= ";
/// With fewer random characters, the placeholder could be taken for other text, or even be the value.
const MIN_RANDOM: usize = 6;

/// A random text of the same length, known prefix, separators and alphabet as `value`, which must be ASCII.
pub fn placeholder_for(value: &str) -> io::Result<String> {
    let is_kept = |character: char| SEPARATORS.contains(character);
    let random_count = |text: &str| text.chars().filter(|character| !is_kept(*character)).count();
    let prefix = PUBLIC_PREFIXES
        .split(' ')
        .find(|prefix| value.strip_prefix(prefix).is_some_and(|rest| random_count(rest) >= MIN_RANDOM));
    let (prefix, rest) = value.split_at(prefix.map_or(0, str::len));
    let (alphabet, keeps_separators) = (alphabet_of(rest), random_count(rest) >= MIN_RANDOM);
    loop {
        let mut placeholder = prefix.to_owned();
        for character in rest.chars() {
            placeholder.push(if keeps_separators && is_kept(character) { character } else { draw(&alphabet)? });
        }
        if placeholder != value || value.is_empty() {
            return Ok(placeholder);
        }
    }
}

/// For the whole text and not for each place, which would tell much of the value.
fn alphabet_of(text: &str) -> Vec<char> {
    let is_hex = text.chars().filter(char::is_ascii_alphabetic).all(|letter| letter.is_ascii_hexdigit());
    let classes = if is_hex { ['0'..='9', 'a'..='f', 'A'..='F'] } else { ['0'..='9', 'a'..='z', 'A'..='Z'] };
    let used = classes.into_iter().filter(|class| text.chars().any(|character| class.contains(&character)));
    Some(used.flatten().collect::<Vec<_>>())
        .filter(|alphabet| !alphabet.is_empty())
        .unwrap_or_else(|| ('a'..='z').collect())
}

fn draw(alphabet: &[char]) -> io::Result<char> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(alphabet[usize::from_ne_bytes(bytes) % alphabet.len()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_has_the_shape_and_nothing_else() {
        let shape = |text: &str| text.replace(|character: char| character.is_ascii_alphanumeric(), "x");
        for (value, prefix, alphabet) in [
            ("ghp_Zy1madeUpmadeUpmadeUpmadeUp", "ghp_", char::is_ascii_alphanumeric as fn(&char) -> bool),
            ("0f3a5c7e-1111-4222-8333-abcdefabcdef", "", char::is_ascii_hexdigit),
            ("correctly-horse-battery-staple", "", char::is_ascii_lowercase),
        ] {
            let (one, other) = (placeholder_for(value).unwrap(), placeholder_for(value).unwrap());
            assert!(one != other && shape(&one) == shape(value) && one.starts_with(prefix), "{one}");
            assert!(one[prefix.len()..].chars().all(|character| character == '-' || alphabet(&character)), "{one}");
            assert_ne!(one[prefix.len()..][..8], value[prefix.len()..][..8]);
        }
        assert!(placeholder_for("-_-_-_-_").unwrap().chars().all(|character| character.is_ascii_lowercase()));
    }
}
