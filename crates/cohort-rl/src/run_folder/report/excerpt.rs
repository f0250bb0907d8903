//! Shortens a long text, and says so in its place.

/// Of a prompt, a reply or all turns of an episode.
pub const LONGEST_TEXT: usize = 8000;

/// `text`, or its two ends if it has more than `limit` characters. A reply's answer is usually at its end.
pub fn excerpt(text: String, limit: usize) -> String {
    // No text has more characters than bytes, and bytes need no counting.
    let length = if text.len() <= limit { text.len() } else { text.chars().count() };
    if length <= limit {
        return text;
    }
    let kept = limit / 2;
    let start = String::from_iter(text.chars().take(kept));
    let end = String::from_iter(text.chars().skip(length - kept));
    format!("{start}\n[… {} characters left out of this page …]\n{end}", length - 2 * kept)
}
