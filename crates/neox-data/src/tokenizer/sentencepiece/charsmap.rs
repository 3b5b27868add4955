//! A model's table of characters to replace, which is NFKC by default.

use tokenizers::normalizers::{Precompiled, Replace};
use tokenizers::{NormalizedString, Normalizer, NormalizerWrapper, Result};

/// The steps that apply `charsmap` to all of a text but its `symbols`, which come longest first.
pub(super) fn steps(charsmap: &[u8], symbols: &[&str]) -> Result<Vec<NormalizerWrapper>> {
    if charsmap.is_empty() {
        return Ok(Vec::new());
    } else if !is_sound(charsmap) {
        return Err("its table for normalising text is damaged".into());
    }
    let table = Precompiled::from(charsmap)?;
    // A symbol that the table would change, such as a newline, passes it as a private character.
    let (mut hide, mut restore) = (Vec::new(), Vec::new());
    let mut stand_ins = ('\u{100000}'..=char::MAX).map(String::from);
    for &symbol in symbols {
        let mut normalized = NormalizedString::from(symbol);
        table.normalize(&mut normalized)?;
        // SentencePiece writes a symbol's spaces as `▁`, and matches those after the table.
        if normalized.get().replace(' ', "▁") != symbol {
            let stand_in = stand_ins.next().ok_or("it has too many user-defined symbols")?;
            hide.push(Replace::new(symbol, &stand_in)?.into());
            restore.push(Replace::new(stand_in, symbol)?.into());
        }
    }
    Ok([hide, vec![table.into()], restore].concat())
}

/// Whether every link of the table stays inside it, which the library takes on trust.
///
/// The table is a length, a double-array trie of that many bytes, and the texts that its leaves
/// point into. A node's children lie in the block of 256 units that its offset leads to.
fn is_sound(charsmap: &[u8]) -> bool {
    const LEAF: u32 = 1 << 31;
    const HAS_LEAF: u32 = 1 << 8;
    let parts = charsmap.split_first_chunk().and_then(|(len, rest)| {
        let (trie, texts) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        Some((trie, str::from_utf8(texts).ok()?))
    });
    let Some((trie, texts)) = parts.filter(|(trie, _)| trie.len().is_multiple_of(4 * 256)) else {
        return false;
    };
    let units: Vec<_> = trie.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
    let leads_inside = |(at, &unit): (usize, &u32)| {
        let offset = (unit as usize >> 10) << if unit & 1 << 9 == 0 { 0 } else { 8 };
        let is_text = |leaf: &u32| texts.is_char_boundary((leaf & !LEAF) as usize);
        unit & LEAF != 0
            || units.get(at ^ offset).is_some_and(|leaf| unit & HAS_LEAF == 0 || is_text(leaf))
    };
    units.first().is_some_and(|root| root & LEAF == 0) && units.iter().enumerate().all(leads_inside)
}
