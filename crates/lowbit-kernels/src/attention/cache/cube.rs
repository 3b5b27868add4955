//! One kernel takes the scores and another mixes the values, so that even a single token has work
//! for many warps. Sizes and places count vectors.

use burn::backend::ops::FloatTensorOps;
use burn::tensor::DType;

use super::CacheKernels;
use super::pieces::{FIELDS, Pieces, Run};
use crate::attention::Heads;
use crate::attention::boundaries::Extents;
use crate::attention::reach::cube::{Sight, sight};
use crate::attention::scoring::cube::{Cap, cap};
use crate::attention::setup::Setup;
use crate::cube::*;
use crate::special::exp;

const PAGE: usize = Pieces::PAGE;

/// Where a token's heads lie in its row, and in the cache.
#[derive(CubeLaunch, CubeType)]
struct Places {
    table: Box<[i32]>,
    tokens: usize,
    first_token: usize,
    width: usize,
    pitch: usize,
    first_key: usize,
    first_value: usize,
    #[cube(comptime)]
    heads: usize,
    #[cube(comptime)]
    groups: usize,
    #[cube(comptime)]
    size: usize,
}

fn places(
    table: &CubeTensor,
    [first, tokens]: [usize; 2],
    heads: Heads,
    vector: usize,
) -> PlacesLaunch {
    let [_, key, value] = heads.columns(0).map(|column| column / vector);
    let [width, pitch, size] = [heads.width(), heads.pitch(), heads.size()].map(|it| it / vector);
    let (queries, keys) = (heads.queries(), heads.keys());
    PlacesLaunch::new(buffer(table), tokens, first, width, pitch, key, value, queries, keys, size)
}

#[cube]
impl Places {
    fn field(&self, token: usize, #[comptime] field: usize) -> usize {
        self.table[FIELDS * (self.first_token + token) + field] as usize
    }

    fn position(&self, token: usize) -> usize {
        self.field(token, 0usize)
    }

    fn first_score(&self, token: usize, head: usize) -> usize {
        self.field(token, 2usize) * self.heads + head * (self.position(token) + 1)
    }

    fn pages(&self, token: usize) -> usize {
        self.field(token, 1usize)
    }

    /// The start of a key in the sequence with these `pages`. Its value is a page of keys further on.
    fn key(&self, pages: usize, group: usize, position: usize) -> usize {
        let page = self.table[pages + position / PAGE] as usize;
        (2 * PAGE * (page * self.groups + group) + position % PAGE) * self.size
    }

    fn group(&self, head: usize) -> usize {
        head * self.groups / self.heads
    }
}

/// One unit for each vector of a key, and that of its value.
#[cube(launch, address_type = "dynamic")]
fn store_kernel<X: Float, N: Size>(
    entries: &mut [Vector<X, N>],
    qkv: LinearView<'_, Vector<X, N>>,
    places: Places,
    #[define(X)] _type: ElemType,
) {
    let (column, head) = (ABSOLUTE_POS % places.size, ABSOLUTE_POS / places.size);
    let (token, group) = (head / places.groups, head % places.groups);
    if token >= places.tokens {
        terminate!();
    }
    let from = token * places.width + group * places.pitch + column;
    let to = places.key(places.pages(token), group, places.position(token)) + column;
    entries[to] = qkv.read(from + places.first_key);
    entries[to + PAGE * places.size] = qkv.read(from + places.first_value);
}

/// One unit for each score, with room for `longest` in each row.
#[cube(launch, address_type = "dynamic")]
fn score_kernel<X: Float, N: Size>(
    entries: &[Vector<X, N>],
    qkv: LinearView<'_, Vector<X, N>>,
    scores: &mut [f32],
    places: Places,
    sight: Sight,
    cap: Cap,
    scale: f32,
    longest: usize,
    #[define(X)] _type: ElemType,
) {
    let (key, row) = (ABSOLUTE_POS % longest, ABSOLUTE_POS / longest);
    let (token, head) = (row / places.heads, row % places.heads);
    if token >= places.tokens {
        terminate!();
    }
    let position = places.position(token);
    if key >= sight.first_key(head, position) && key <= position {
        let query = (places.first_token + token) * places.width + head * places.pitch;
        let start = places.key(places.pages(token), places.group(head), key);
        let mut products = Floats::<N>::new(0.0f32);
        for column in 0..places.size {
            products += widen(qkv.read(query + column)) * widen(entries[start + column]);
        }
        let (score, slope) = (cap.apply(total(products)), sight.slope(head) / scale);
        scores[places.first_score(token, head) + key] = sight.faded(score, slope, position, key);
    }
}

/// One warp for each vector of the output. Its units share the keys out.
#[cube(launch, address_type = "dynamic")]
fn mix_kernel<X: Float, N: Size>(
    entries: &[Vector<X, N>],
    scores: &[f32],
    output: &mut [Vector<X, N>],
    places: Places,
    sight: Sight,
    scale: f32,
    #[comptime] warp: usize,
    #[define(X)] _type: ElemType,
) {
    let (lane, item) = (ABSOLUTE_POS % warp, ABSOLUTE_POS / warp);
    let (column, row) = (item % places.size, item / places.size);
    let (token, head) = (row / places.heads, row % places.heads);
    if token >= places.tokens {
        terminate!();
    }
    let (position, start) = (places.position(token), places.first_score(token, head));
    let first = sight.first_key(head, position) + lane;
    let mut largest = scores[start + position];
    for key in range_stepped(first, position + 1, warp) {
        largest = select(scores[start + key] > largest, scores[start + key], largest);
    }
    let max = warp_max::<f32>(largest, warp);
    let (pages, group) = (places.pages(token), places.group(head));
    let mut weights = 0.0f32;
    let mut sums = Floats::<N>::new(0.0f32);
    for key in range_stepped(first, position + 1, warp) {
        let weight = exp((scores[start + key] - max) * scale);
        let value = places.key(pages, group, key) + PAGE * places.size + column;
        weights += weight;
        sums += widen(entries[value]) * Vector::new(weight);
    }
    let all_weights = warp_sum::<f32>(weights, warp);
    #[unroll]
    for element in 0..N::value() {
        sums.insert(element, warp_sum::<f32>(sums.extract(element), warp) / all_weights);
    }
    if lane == 0 {
        output[item] = Vector::cast_from(sums);
    }
}

/// It sets the order of a score's sum, so it follows the heads alone.
fn vector_for(qkv: CubeTensor, heads: Heads) -> (CubeTensor, usize) {
    let vector = widest_vector(&qkv.client).min(alignment(heads.size()));
    (if vector_width(&[&qkv]) < vector { dense(qkv) } else { qkv }, vector)
}

impl CacheKernels for CubeBackend {
    fn blank_entries(like: CubeTensor, len: usize) -> CubeTensor {
        // Growing copies all of it, and a check of the device's memory would report unwritten parts.
        Self::float_zeros([len].into(), &like.device, like.dtype.into())
    }

    fn store_entries(
        entries: CubeTensor,
        qkv: CubeTensor,
        table: CubeTensor,
        heads: Heads,
    ) -> CubeTensor {
        let (entries, (qkv, vector)) = (dense(exclusive(entries)), vector_for(qkv, heads));
        let tokens = qkv.meta.shape()[0];
        let grid = Grid::units(tokens * heads.keys() * heads.size() / vector, &[&entries, &qkv]);
        launch!(store_kernel[grid](
            vector,
            buffer(&entries),
            view(&qkv),
            places(&table, [0, tokens], heads, vector),
            element(&qkv),
        ));
        entries
    }

    fn attend_to_entries(
        entries: CubeTensor,
        qkv: CubeTensor,
        table: CubeTensor,
        run: Run,
        Setup { heads, scoring, reach, .. }: Setup,
    ) -> CubeTensor {
        let ((qkv, vector), rows) = (vector_for(qkv, heads), run.tokens * heads.queries());
        let places = || places(&table, [run.first, run.tokens], heads, vector);
        let sight = || sight(reach, &Extents::WholeSamples, heads.queries(), run.longest);
        let scores = empty(&qkv, [run.scores * heads.queries()], DType::F32);
        let grid = Grid::units(rows * run.longest, &[&entries, &qkv, &scores]);
        launch!(score_kernel[grid](
            vector,
            buffer(&entries),
            view(&qkv),
            buffer(&scores),
            places(),
            sight(),
            cap(scoring),
            scoring.scale,
            run.longest,
            element(&qkv),
        ));
        let output = empty(&qkv, [run.tokens, heads.queries() * heads.size()], qkv.dtype);
        // A cube for each warp spreads a few tokens over the card, and leaves ptxas enough registers.
        let (items, warp) = (len(&output) / vector, warp_size(&qkv.client));
        let grid = Grid::cubes(items, warp, &[&entries, &scores, &output]);
        launch!(mix_kernel[grid](
            vector,
            buffer(&entries),
            buffer(&scores),
            buffer(&output),
            places(),
            sight(),
            scoring.scale,
            grid.warp,
            element(&qkv),
        ));
        output
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let heads = Heads::new(12, 4, 64);
    let (qkv, table) = (gpu.floats([64, heads.width()]), gpu.tensor([4096], DType::I32));
    let entries =
        CubeBackend::store_entries(gpu.floats([1 << 22]), qkv.clone(), table.clone(), heads);
    let reach = crate::Reach { window: Some(64), alibi: true, ..Default::default() };
    let scoring = crate::Scoring { scale: 0.125, cap: Some(50.0) };
    let run = Run { first: 0, tokens: 64, is_whole: false, scores: 64 * 128, longest: 128 };
    let setup = Setup { heads, scoring, reach, dropout: crate::Dropout::NONE };
    CubeBackend::attend_to_entries(entries, qkv, table, run, setup);
});
