//! Turns errors into text for users.

/// An error that ends a command. Its message is all that the user sees, so it names the cause and the remedy.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// Describes a decoding error without the value. serde's own message quotes the value, which may be a secret.
pub fn place_of(error: &serde_json::Error) -> String {
    format!("{:?} error at byte {}", error.classify(), error.column()).to_lowercase()
}

/// An error and each of its sources, outermost first.
pub fn causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<std::io::Error>() {
        // `source` would skip the error that an io::Error wraps.
        Some(io) => io.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}

/// The innermost cause of an error, which is usually the one that a person can act on.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}
