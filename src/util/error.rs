//! Turns errors into text for users.

/// An error that ends a command. Its message is all that the user sees, so it names the cause and the remedy.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// Describes a decoding error without the value. serde's own message quotes the value, which may be a secret.
pub fn place_of(error: &serde_json::Error) -> String {
    format!("{:?} error at byte {}", error.classify(), error.column()).to_lowercase()
}

/// The innermost cause of an error, which is usually the one that a person can act on.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}
