//! Where the assistant's turns lie in a rendered conversation.

use std::ops::Range;

use super::chat_template::{Bound, ChatTemplate, MARK, marked_turns};
use super::{Conversation, Turn};

/// A conversation as its template renders it.
pub(super) struct Rendered {
    pub text: String,
    pub answers: Vec<Answer>,
}

/// The bytes that the model is to write for one turn.
pub(super) struct Answer {
    pub body: Range<usize>,
    /// Where the end token after it ends.
    pub end: usize,
}

impl ChatTemplate {
    pub(super) fn render(&self, conversation: &Conversation) -> Result<Rendered, String> {
        let (bound, turns) = (self.bind(conversation), &conversation.turns);
        let text = bound.whole()?;
        let mut answers: Vec<Answer> = Vec::new();
        for at in conversation.answers() {
            let floor = answers.last().map_or(0, |last| last.end);
            let start = start_of(at, turns, &bound, &text).filter(|&start| start >= floor);
            let answer = start.and_then(|start| self.answer(&text, start, &turns[at]));
            let answer = answer.ok_or_else(|| {
                format!("the place of turn {} in its text cannot be found", at + 1)
            })?;
            let body = text[answer.body.clone()].replacen(turns[at].content().trim(), "", 1);
            if turns[at].called_tools().any(|name| body.trim().is_empty() || !body.contains(name)) {
                return Err(format!("it leaves out the tool calls of turn {}", at + 1));
            }
            answers.push(answer);
        }
        Ok(Rendered { text, answers })
    }

    /// From `start` to the first end token that `turn` does not spell out itself.
    fn answer(&self, text: &str, start: usize, turn: &Turn) -> Option<Answer> {
        let content = turn.content().trim_end();
        let inner = self.ends.iter().find_map(|end| content.strip_suffix(end)).unwrap_or(content);
        let closing = |end: &String| {
            let spelt = inner.matches(end).count();
            let (at, _) = text[start..].match_indices(end).nth(spelt)?;
            Some(Answer { body: start..start + at, end: start + at + end.len() })
        };
        self.ends.iter().filter_map(closing).min_by_key(|answer| answer.end)
    }
}

/// Where turn `at` starts in `whole`, the rendering of all `turns`.
fn start_of(at: usize, turns: &[Turn], bound: &Bound, whole: &str) -> Option<usize> {
    let prompt = bound.prompt(at).ok();
    if let Some(prompt) = prompt.as_ref().filter(|prompt| whole.starts_with(*prompt)) {
        return Some(prompt.len());
    }
    // The template rewrites turns once the user has spoken again: it may drop their reasoning, or
    // move the system prompt to the last. So render this one marked, and as early as it really is.
    let is_earlier = turns[at..].iter().any(|turn| turn.role() == "user");
    let probe = bound.continued(at, &marked_turns()[..if is_earlier { 3 } else { 1 }]).ok()?;
    let shared = probe.chars().zip(whole.chars()).take_while(|(ours, theirs)| ours == theirs);
    let start = shared.map(|(shared, _)| shared.len_utf8()).sum();

    // The two may part before the mark, but not before the turn.
    let previous = at.checked_sub(1).map_or("", |before| turns[before].content().trim());
    let parted = probe[start..].split_once(MARK)?.0;
    if !previous.is_empty() && parted.contains(previous) && !probe[..start].contains(previous) {
        return None;
    }
    // Whitespace that a prompt does not end with is the model's to write.
    let [ours, given] = [&whole[..start], prompt.as_deref().unwrap_or(&whole[..start])]
        .map(|text| &text[text.trim_end().len()..]);
    Some(start - ours.strip_prefix(given).map_or(0, str::len))
}
