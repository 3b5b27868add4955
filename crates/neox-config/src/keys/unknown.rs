//! What to say of a key that is not in the table.

use super::table::KEYS;
use super::{MAX_LEN, Status, foreign, status};
use crate::yaml::shorten;

/// The message for `key`. It suggests another only where that is likely to be what was meant.
pub(crate) fn unknown(key: &str) -> String {
    let key = &shorten(key, MAX_LEN);
    let mut holders = key.match_indices(['.', '[']).map(|(end, _)| &key[..end]);
    if let Some(holder) = holders.find(|holder| status(holder) == Some(Status::Honoured)) {
        return format!("unknown key; `{holder}` can only be set as a whole");
    }
    if key.contains('\u{a0}') {
        return "unknown key; it has a no-break space, which YAML takes for a letter".to_owned();
    }
    let typed = key.to_lowercase().replace('-', "_");
    // `quantization.lora.dropout` is peft's `lora_dropout`, and not the model's `dropout`.
    let with_block = typed.strip_prefix("quantization.").unwrap_or(&typed).replace('.', "_");
    let foreign = foreign::names().filter_map(|(name, advice)| {
        // Inside one of our blocks, a slip in one of its keys is as likely.
        let in_block = usize::from(typed.contains('.'));
        let by_last_name = slips(last_name(&typed), name).map(|slips| slips + in_block);
        let slips = if with_block == name { 0 } else { by_last_name? };
        Some(((slips, Guess::Foreign), advice.to_owned()))
    });
    let ours = KEYS.iter().filter_map(|&(known, status)| {
        Some((
            likeness(&typed, known)?,
            format!("the nearest valid one is `{}`", status.key(known)),
        ))
    });
    match ours.chain(foreign).min_by_key(|&(rank, _)| rank) {
        Some((_, advice)) => format!("unknown key; {advice}"),
        None => "unknown key; docs/configuration.md lists the keys".to_owned(),
    }
}

/// Decides between guesses that need equally many slips, likeliest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Guess {
    Misspelt,
    Foreign,
    Misplaced,
}

fn likeness(typed: &str, known: &str) -> Option<(usize, Guess)> {
    let misspelt = slips(typed, known).filter(|_| {
        // A long block's name must not buy slips for a short name inside it.
        let names = [typed, known].map(last_name);
        slips(names[0], names[1]).is_some() || typed.replace('.', "_") == known.replace('.', "_")
    });
    // Words such as `type` and `enabled` could belong to any block.
    let is_telling = last_name(known).contains('_')
        || known.starts_with("optimizer.params.")
        || !known.contains('.')
        || typed.contains('.') && known.ends_with(typed);
    let misplaced = slips(last_name(typed), last_name(known)).filter(|_| is_telling);
    misspelt.map(|slips| (slips, Guess::Misspelt)).or(misplaced.map(|it| (it, Guess::Misplaced)))
}

/// The edits that make `typed` into `name`, if they are few enough for slips of the finger.
fn slips(typed: &str, name: &str) -> Option<usize> {
    let most = match name.len() {
        ..=3 => 0,
        4..=11 => 1,
        _ => 2,
    };
    Some(strsim::damerau_levenshtein(typed, name)).filter(|&edits| edits <= most)
}

fn last_name(key: &str) -> &str {
    key.rsplit_once('.').map_or(key, |(_, name)| name)
}
