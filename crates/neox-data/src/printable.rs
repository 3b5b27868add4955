//! Text that is safe to show on a terminal.

use std::fmt::{Display, Write};

/// `text` with every character that a terminal would obey spelt out, as in `\u001b`.
///
/// Messages quote file names and the contents of files. Line feeds and tabs stay, and JSON keeps its
/// meaning, since this is its own escape.
pub fn printable(text: impl Display) -> String {
    let mut shown = String::new();
    for c in text.to_string().chars() {
        // These reorder the text around them.
        let is_bidi = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() && !matches!(c, '\n' | '\t') || is_bidi {
            write!(shown, "\\u{:04x}", u32::from(c)).expect("a string takes any text");
        } else {
            shown.push(c);
        }
    }
    shown
}
