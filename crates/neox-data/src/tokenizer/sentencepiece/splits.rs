//! Where to cut a text so that the library finds the pieces that SentencePiece finds.

use foldhash::HashSet;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{Result, SplitDelimiterBehavior};

use super::proto::{Algorithm, Kind, Spec};

/// `symbols` are the user-defined ones, longest first.
pub(super) fn new(spec: &Spec, symbols: &[&str]) -> Result<Sequence> {
    let mut steps = Vec::new();
    let mut split = |pattern, behavior| {
        Split::new(SplitPattern::Regex(pattern), behavior, false).map(|it| steps.push(it.into()))
    };
    // As added tokens, the symbols would each be followed by a new text's leading space.
    if spec.trainer.algorithm() != Algorithm::Unigram {
        let escaped: Vec<_> = symbols.iter().map(|symbol| regex::escape(symbol)).collect();
        split(escaped.join("|"), SplitDelimiterBehavior::Isolated)?;
    }
    for seam in seams(spec) {
        let [left, right] = seam.map(|it| regex::escape(&it.to_string()));
        split(format!("{left}(?={right})"), SplitDelimiterBehavior::MergedWithPrevious)?;
    }
    Ok(Sequence::new(steps))
}

/// The library would take `<s>` or `<0x41>` in a text for that piece. A cut inside it stops that,
/// and changes nothing else if it falls between two characters that no piece of text has together.
fn seams(spec: &Spec) -> Vec<[char; 2]> {
    let of_text = || spec.of_kind(Kind::Normal).chain(spec.of_kind(Kind::UserDefined));
    let joined: HashSet<_> = of_text().flat_map(pairs).collect();
    let known: HashSet<_> = spec.of_kind(Kind::Normal).flat_map(str::chars).collect();
    // Unknown characters that follow each other become one token.
    let fuses = |pair: &[char; 2]| !pair.iter().any(|it| known.contains(it));
    let mut seams = Vec::new();
    for piece in
        [Kind::Unknown, Kind::Control, Kind::Byte].into_iter().flat_map(|it| spec.of_kind(it))
    {
        if !pairs(piece).any(|pair| seams.contains(&pair)) {
            seams.extend(pairs(piece).filter(|pair| !joined.contains(pair)).min_by_key(fuses));
        }
    }
    seams
}

fn pairs(text: &str) -> impl Iterator<Item = [char; 2]> {
    text.chars().zip(text.chars().skip(1)).map(<[char; 2]>::from)
}
