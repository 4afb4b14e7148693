//! What a stage says of a document that it leaves out.

/// Why a document is left out.
pub(crate) struct Dropped {
    /// What the summary counts it under, such as `min_tokens` or `gopher:word_count`.
    pub rule: String,
    /// What was found in this document.
    pub cause: String,
}
