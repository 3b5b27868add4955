//! Finding stop strings in a text that is still growing.

/// What is known of a text's end.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Scan {
    /// A stop string begins at this byte.
    Stop(usize),
    /// None begins before this byte, whatever follows.
    Clear(usize),
}

/// Looks for `stops` in `text`, which is known to be clear up to the byte `from`.
pub(crate) fn scan(text: &str, from: usize, stops: &[String]) -> Scan {
    let rest = &text[from..];
    if let Some(first) = stops.iter().filter_map(|stop| rest.find(stop)).min() {
        return Scan::Stop(from + first);
    }
    let may_begin = |&place: &usize| stops.iter().any(|stop| stop.starts_with(&rest[place..]));
    let mut places = rest.char_indices().map(|(place, _)| place);
    Scan::Clear(from + places.find(may_begin).unwrap_or(rest.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scanned(text: &str, from: usize) -> Scan {
        scan(text, from, &["aab".to_owned(), "é!".to_owned()])
    }

    #[test]
    fn the_stop_that_begins_first_wins() {
        assert_eq!(scanned("xé!aab", 0), Scan::Stop(1));
        assert_eq!(scanned("xaaabé!", 1), Scan::Stop(2));
    }

    #[test]
    fn only_what_may_begin_a_stop_is_held_back() {
        assert_eq!(scanned("xaaa", 1), Scan::Clear(2));
        assert_eq!(scanned("aaé", 0), Scan::Clear(2));
        assert_eq!(scanned("aaéb", 2), Scan::Clear(5));
    }
}
