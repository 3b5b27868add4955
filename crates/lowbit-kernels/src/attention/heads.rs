//! Where each head's query, key and value lie in a token's row.

use burn::tensor::Tensor;

/// The heads of one token, as the linear layer before attention writes them.
///
/// With a key for each query, a row is each head's query, key and value in turn. With fewer, it is
/// all queries, then all keys, then all values, and neighbouring queries share a key and a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    queries: usize,
    keys: usize,
    size: usize,
}

impl Heads {
    /// So many heads of `queries`, and of `keys` with their values, each `size` wide.
    ///
    /// # Panics
    /// If any is zero, or `keys` does not divide `queries`.
    pub fn new(queries: usize, keys: usize, size: usize) -> Self {
        let is_whole = queries > 0 && size > 0 && queries.is_multiple_of(keys);
        assert!(is_whole, "{queries} heads of size {size} cannot share {keys} keys");
        Self { queries, keys, size }
    }

    /// The heads of queries.
    pub fn queries(self) -> usize {
        self.queries
    }

    /// The heads of keys, and so of values.
    pub fn keys(self) -> usize {
        self.keys
    }

    /// The columns of one query, key or value.
    pub fn size(self) -> usize {
        self.size
    }

    /// The queries that share a key.
    pub fn sharing(self) -> usize {
        self.queries / self.keys
    }

    /// The columns of a row.
    pub fn width(self) -> usize {
        (self.queries + 2 * self.keys) * self.size
    }

    /// The columns from one query to the next, and likewise for keys and for values.
    pub fn pitch(self) -> usize {
        if self.is_interleaved() { 3 * self.size } else { self.size }
    }

    /// The first column of the query of `head`, and of the key and the value that it reads.
    pub fn columns(self, head: usize) -> [usize; 3] {
        let [queries, keys] =
            if self.is_interleaved() { [1, 1] } else { [self.queries, self.keys] };
        let key = queries * self.size + head / self.sharing() * self.pitch();
        [head * self.pitch(), key, key + keys * self.size]
    }

    /// The same queries, each with a key and a value of its own.
    #[must_use]
    pub fn ungrouped(self) -> Self {
        Self { keys: self.queries, ..self }
    }

    /// Views of the queries, the keys and the values in `[batch, positions, width]`. Each is
    /// `[batch, positions, its heads, size]`.
    pub fn split(self, qkv: Tensor<3>) -> [Tensor<4>; 3] {
        let ([batch, positions, _], pitch) = (qkv.dims(), self.pitch());
        let all = qkv.reshape([batch, positions, self.width() / pitch, pitch]);
        let (firsts, counts) = (self.columns(0), [self.queries, self.keys, self.keys]);
        std::array::from_fn(|part| {
            let (head, column) = (firsts[part] / pitch, firsts[part] % pitch);
            let (heads, columns) = (head..head + counts[part], column..column + self.size);
            all.clone().slice([0..batch, 0..positions, heads, columns])
        })
    }

    /// Undoes [`split`](Self::split), into a new tensor.
    pub fn join(self, parts: [Tensor<4>; 3]) -> Tensor<3> {
        let ([batch, positions, ..], dim) =
            (parts[0].dims(), 2 + usize::from(self.is_interleaved()));
        Tensor::cat(parts.into(), dim).reshape([batch, positions, self.width()])
    }

    fn is_interleaved(self) -> bool {
        self.keys == self.queries
    }
}
