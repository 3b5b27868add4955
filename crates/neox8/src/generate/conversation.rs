//! What has been said in an interactive chat.

use neox_data::{Prompter, Result, Turn, counted};

use crate::output::note;

pub struct Conversation<'a> {
    prompter: &'a Prompter<'a>,
    /// The user's and the assistant's in turn.
    turns: Vec<Turn>,
    /// The most tokens of a prompt that has earlier turns.
    longest: usize,
}

impl<'a> Conversation<'a> {
    /// One for texts of at most `limit` tokens. Earlier turns give way to an answer's `max_tokens`,
    /// but may always have half of the text.
    pub fn new(prompter: &'a Prompter<'a>, limit: usize, max_tokens: usize) -> Self {
        Self { prompter, turns: Vec::new(), longest: limit - max_tokens.min(limit / 2) }
    }

    /// The ids that ask `prompt` after the newest exchanges that fit. Nothing is forgotten until
    /// it has an answer, since it may be too long even alone.
    pub fn ask(&self, prompt: &str) -> Result<Asked> {
        let mut turns = [&self.turns[..], &[Turn::user(&self.prompter.fill(prompt)?)]].concat();
        loop {
            let ids = self.prompter.chat(&turns)?;
            if ids.len() <= self.longest || turns.len() == 1 {
                return Ok(Asked { ids, turns });
            }
            turns.drain(..2);
        }
    }

    pub fn remember(&mut self, Asked { mut turns, .. }: Asked, answer: &str) {
        if let dropped @ 1.. = (self.turns.len() + 1 - turns.len()) / 2 {
            let exchanges = counted(dropped, "exchange");
            note(format_args!(
                "the conversation outgrew the context, and lost {exchanges} from its start"
            ));
        }
        turns.push(Turn::assistant(answer.trim()));
        self.turns = turns;
    }
}

/// A prompt in its conversation.
pub struct Asked {
    pub ids: Vec<u32>,
    turns: Vec<Turn>,
}
