//! Prompts from a file or a keyboard, divided as GPT-NeoX divides them.
//!
//! The text comes from [`neox_data::decode_text`], and so has `\n` line ends.

use std::io::{self, BufRead};

/// The pieces of `text` between each `prompt_end`, trimmed, less the empty ones.
pub fn split_prompts(text: &str, prompt_end: &str) -> Vec<String> {
    let pieces = text.split(prompt_end).map(str::trim);
    pieces.filter(|piece| !piece.is_empty()).map(str::to_owned).collect()
}

/// Reads lines up to one that holds `prompt_end`, and gives what came before that, untrimmed.
/// `None` is the end of the input.
pub fn read_prompt(input: &mut impl BufRead, prompt_end: &str) -> io::Result<Option<String>> {
    let mut prompt = String::new();
    while input.read_line(&mut prompt)? > 0 {
        if let Some(end) = prompt.find(prompt_end) {
            prompt.truncate(end);
            return Ok(Some(prompt));
        }
    }
    Ok((!prompt.is_empty()).then_some(prompt))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prompts_in_a_file_are_trimmed_and_empty_ones_dropped() {
        assert_eq!(split_prompts(" a \n\nb\nc\n\n\n\n", "\n\n"), ["a", "b\nc"]);
    }

    #[test]
    fn a_typed_prompt_runs_to_its_end_mark_or_the_end_of_the_input() {
        let mut input = neox_data::decode_text("\u{feff}a \r\nb; dropped\r;\nc".as_bytes());
        let prompts = std::iter::from_fn(|| read_prompt(&mut input, ";").unwrap());
        assert_eq!(prompts.collect::<Vec<_>>(), ["a \nb", "", "c"]);
    }
}
