//! Which keys a query sees, and how their distance counts.

/// How far back attention looks. The default sees every earlier position alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reach {
    /// A position sees itself and at most this many before it.
    pub window: Option<usize>,
    /// Whether scores fall by a slope for each position of distance (ALiBi; Press et al., 2022).
    /// With n heads, n a power of two, head h has the slope 2^(−8(h + 1) / n). Heads beyond a
    /// power of two take every other slope of the next.
    pub alibi: bool,
    /// Where the heads are split across ranks: how many come before those at hand, and how many
    /// after them. The slopes and the dropout masks go by a head's place among all.
    pub other_heads: [usize; 2],
}

impl Reach {
    /// The first key that `query` sees.
    pub(crate) fn first_key(self, query: usize) -> usize {
        query - self.span(query)
    }

    /// The window, but no more than `limit`.
    pub(crate) fn span(self, limit: usize) -> usize {
        self.window.map_or(limit, |window| window.min(limit))
    }

    /// How many heads there are, of which `heads` are at hand.
    fn all(self, heads: usize) -> usize {
        heads + self.other_heads.iter().sum::<usize>()
    }

    /// The largest power of two within those.
    fn base(self, heads: usize) -> usize {
        1 << self.all(heads).ilog2()
    }

    /// The place of a `head` among those of all ranks. Both count on through the samples.
    pub(crate) fn place(self, head: usize, heads: usize) -> usize {
        head / heads * self.all(heads) + self.other_heads[0] + head % heads
    }

    pub(crate) fn slope(self, head: usize, heads: usize) -> f32 {
        let (head, base) = (self.other_heads[0] + head, self.base(heads));
        let halves = if head < base { 2 * head + 2 } else { 2 * (head - base) + 1 };
        if self.alibi { (-4.0 * halves as f32 / base as f32).exp2() } else { 0.0 }
    }
}

#[cfg(feature = "cubecl")]
pub(crate) mod cube {
    use super::Reach;
    use crate::attention::boundaries::Extents;
    use crate::cube::*;
    use crate::special::exp2;

    /// A [`Reach`] and the examples' boundaries in a kernel, which is compiled without the parts
    /// that are off. A `head` may count on through the samples.
    #[derive(CubeLaunch, CubeType)]
    pub struct Sight {
        /// For each token, the first and the last place of its example.
        extents: ComptimeOption<Box<[i32]>>,
        window: usize,
        positions: usize,
        heads: usize,
        first_head: usize,
        all_heads: usize,
        base: usize,
        /// Whether any earlier key is out of sight.
        #[cube(comptime)]
        pub bounded: bool,
        #[cube(comptime)]
        pub alibi: bool,
    }

    pub fn sight(
        reach: Reach,
        extents: &Extents<CubeBackend>,
        heads: usize,
        positions: usize,
    ) -> SightLaunch {
        let extents = match extents {
            Extents::WholeSamples => None,
            Extents::Examples(tensor) => Some(buffer(tensor)),
        };
        let window = reach.span(positions);
        let bounded = window < positions || extents.is_some();
        let (first, all, base) = (reach.other_heads[0], reach.all(heads), reach.base(heads));
        let (extents, alibi) = (extents.into(), reach.alibi);
        SightLaunch::new(extents, window, positions, heads, first, all, base, bounded, alibi)
    }

    #[cube]
    impl Sight {
        /// Where the extent of `place` is. A place past the end stands for the last.
        fn entry(&self, head: usize, place: usize) -> usize {
            2 * (head / self.heads * self.positions + min(place, self.positions - 1))
        }

        /// The first key that `query` sees. It never falls as the query rises.
        pub fn first_key(&self, head: usize, query: usize) -> usize {
            let mut first = 0usize;
            if comptime![self.bounded] {
                first = query - min(query, self.window);
            }
            #[comptime]
            if let ComptimeOption::Some(extents) = &self.extents {
                first = max(first, extents[self.entry(head, query)] as usize);
            }
            first
        }

        /// The last query that sees `key`. It never falls as the key rises.
        pub fn last_query(&self, head: usize, key: usize) -> usize {
            let mut last = min(key + self.window, self.positions - 1);
            #[comptime]
            if let ComptimeOption::Some(extents) = &self.extents {
                last = min(last, extents[self.entry(head, key) + 1] as usize);
            }
            last
        }

        /// A query's row in the dropout mask.
        pub fn mask_row(&self, head: usize, query: usize) -> usize {
            let place = head / self.heads * self.all_heads + self.first_head + head % self.heads;
            place * self.positions + query
        }

        pub fn slope(&self, head: usize) -> f32 {
            let head = self.first_head + head % self.heads;
            let halves = select(head < self.base, 2 * head + 2, 2 * (head % self.base) + 1);
            exp2(halves as f32 / self.base as f32 * -4.0f32)
        }

        /// A score, less ALiBi's share. `slope` is in the score's own units.
        pub fn faded(&self, score: f32, slope: f32, query: usize, key: usize) -> f32 {
            if comptime![self.alibi] { score + slope * (key as f32 - query as f32) } else { score }
        }
    }
}
