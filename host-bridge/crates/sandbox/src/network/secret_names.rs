//! Finds the names of secrets, for notes that must hold neither a value nor a placeholder.

use vmtool_protocol::guest::Environment;

use super::secrets::Secrets;

/// Returns the name of the secret that `placeholder` stands for.
pub fn secret_name(secrets: &Secrets, placeholder: &str) -> Option<String> {
    let mut variables = Environment::new();
    secrets.insert_placeholders(&mut variables);
    variables.into_iter().find(|(_, value)| value == placeholder).map(|(name, _)| name)
}

/// Returns the names of the secrets that are JSON Web Tokens. A client may decode one, which fails for a placeholder.
pub fn json_web_tokens(secrets: &Secrets) -> Vec<String> {
    // A token has three or more parts, of which the first is a JSON object in base64.
    let is_token = |word: &str| word.starts_with("eyJ") && word.matches('.').count() >= 2;
    let tokens = secrets.iter().filter(|secret| secret.value.split(' ').any(is_token));
    tokens.filter_map(|secret| secret_name(secrets, &secret.placeholder)).collect()
}
