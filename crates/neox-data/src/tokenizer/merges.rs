//! BPE's list of merges, for vocabularies that come with only a rank for each token.

use std::cmp::Reverse;

use foldhash::HashSet;

/// Every pair of `tokens` that joins into a third, in the order of the third's rank. SentencePiece
/// and tiktoken join any such pair, lowest rank first.
pub(super) fn from_ranks(tokens: &[(&str, f64)]) -> Vec<(String, String)> {
    let known: HashSet<&str> = tokens.iter().map(|&(token, _)| token).collect();
    let mut merges = Vec::new();
    for &(token, rank) in tokens {
        let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        let halves = halves.filter(|(left, right)| known.contains(left) && known.contains(right));
        merges.extend(halves.map(|halves| (rank, halves)));
    }
    // Llama's runs of spaces share a rank, and the leftmost pair wins. So a run that has begun to
    // grow must go on before another starts.
    let tie = |(left, right): (&str, &str)| Reverse((left.len(), right.len()));
    merges.sort_by(|a, b| a.0.total_cmp(&b.0).then(tie(a.1).cmp(&tie(b.1))));
    merges.into_iter().map(|(_, (left, right))| (left.to_owned(), right.to_owned())).collect()
}
