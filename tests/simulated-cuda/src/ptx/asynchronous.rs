//! `cp.async` and `wgmma`, which go on after their instruction. Each warp takes its own rows of a
//! `wgmma`, and needs no other.

use std::array::from_fn;

use super::access::{Pointer, Space, Spaces};
use super::decode::Decoder;
use super::parse::{Operand, number};
use super::tensor_cores::{Element, lines};
use super::warp::{Action, UNDEFINED, Warp, each};
use crate::Outcome;
use crate::card::WARP;
use crate::number::{Float, from_bytes};

const DEPTH: usize = 16;
const ROW_BYTES: usize = 128;

/// What a warp has started and not yet waited for.
#[derive(Default)]
pub struct UnderWay {
    /// Each with its thread and its place in shared memory.
    copies: Vec<(usize, usize, Vec<u8>)>,
    /// Whether copies have landed that `wgmma` may not see yet.
    needs_proxy_fence: bool,
    is_fenced: bool,
    has_open_group: bool,
    groups: usize,
}

impl UnderWay {
    /// After a barrier, another warp may overwrite what a product reads, or multiply what was copied.
    pub fn check_at_barrier(&self) -> Outcome {
        require!(self.groups == 0 && !self.has_open_group, "a `wgmma` is still under way");
        require!(!self.needs_proxy_fence, "no `fence.proxy.async` has followed its copies");
        Ok(())
    }
}

fn on_state(change: impl Fn(&mut UnderWay) + Send + 'static) -> Action {
    Action::Aligned(Box::new(move |warp, _, _| {
        change(&mut warp.under_way);
        Ok(())
    }))
}

pub fn proxy_fence() -> Action {
    on_state(|it| it.needs_proxy_fence = false)
}

fn constant(it: &Decoder, place: usize) -> Option<u64> {
    let Operand::Word(word) = it.operands.get(place)? else { return None };
    number(word)
}

pub fn decode(name: &str, it: &mut Decoder) -> Option<Action> {
    if name == "cp" {
        return it.flag("async").then(|| copy(it))?;
    }
    (it.flag("sync") && it.flag("aligned")).then_some(())?;
    Some(match it.one_of(&["fence", "commit_group", "wait_group", "mma_async"])? {
        "fence" => on_state(|it| it.is_fenced = true),
        "commit_group" => on_state(|it| {
            (it.groups, it.has_open_group, it.is_fenced) = (it.groups + 1, false, false);
        }),
        "wait_group" => {
            let most = constant(it, 0)? as usize;
            on_state(move |it| it.groups = it.groups.min(most))
        }
        _ => multiply(it)?,
    })
}

/// The target is spoilt at once, and has its bytes only after the wait.
fn copy(it: &mut Decoder) -> Option<Action> {
    if it.flag("wait_all") {
        return Some(Action::Aligned(Box::new(|warp, spaces, _| {
            for (thread, at, bytes) in warp.under_way.copies.drain(..) {
                spaces.shared.write(thread, at, &bytes)?;
                warp.under_way.needs_proxy_fence = true;
            }
            Ok(())
        })));
    }
    (it.flag("cg") && it.flag("shared") && it.flag("global") && constant(it, 2)? == 16)
        .then_some(())?;
    let to = Pointer { space: Some(Space::Shared), address: it.address(0)?, len: 16 };
    let from = Pointer { space: Some(Space::Global), address: it.address(1)?, len: 16 };
    Some(Action::Plain(Box::new(move |warp, spaces, active| {
        for lane in each(active) {
            let (thread, at) = (warp.first_thread + lane, to.resolve(warp, lane)?.1);
            let bytes = spaces.global.read(from.resolve(warp, lane)?.1 as u64, 16)?.to_vec();
            spaces.shared.write(thread, at, [UNDEFINED.to_le_bytes(); 2].as_flattened())?;
            warp.under_way.copies.push((thread, at, bytes));
        }
        Ok(())
    })))
}

/// A matrix descriptor with the 128-byte swizzle. Its lines are the rows of A or the columns of B.
struct Described {
    start: usize,
    leading: usize,
    stride: usize,
    /// Whether neighbouring elements belong to neighbouring lines, and not to one sum.
    is_transposed: bool,
}

impl Described {
    fn new(lanes: &[u64; WARP], is_transposed: bool) -> Outcome<Self> {
        let bits = lanes[0];
        require!(lanes.iter().all(|&it| it == bits), "the lanes have different descriptors");
        require!(
            bits >> 46 == 1 << 16,
            "only the 128-byte swizzle with no base offset is simulated"
        );
        let [start, leading, stride] =
            [0, 16, 32].map(|shift| (bits as usize >> shift & 0x3fff) << 4);
        Ok(Self { start, leading, stride, is_transposed })
    }

    fn line(
        &self,
        warp: &Warp,
        spaces: &mut Spaces,
        line: usize,
        float: Float,
    ) -> Outcome<[f64; DEPTH]> {
        let mut terms = [0.0; DEPTH];
        for (term, value) in terms.iter_mut().enumerate() {
            let (row, column) = if self.is_transposed { (term, line) } else { (line, term) };
            let within = row % 8 * ROW_BYTES + column % 64 * 2;
            let plain = self.start + row / 8 * self.stride + column / 64 * self.leading + within;
            let swizzled = plain ^ (plain / ROW_BYTES % 8) << 4;
            *value = float.widen(from_bytes(spaces.shared.read(warp.first_thread, swizzled, 2)?));
        }
        Ok(terms)
    }
}

fn multiply(it: &mut Decoder) -> Option<Action> {
    let columns: usize =
        it.take(|word| word.strip_prefix("m64n")?.strip_suffix("k16")?.parse().ok())?;
    let [Some((Float::F32, 1)), Some((float @ (Float::F16 | Float::Bf16), 1)), other] =
        [(); 3].map(|()| it.floats())
    else {
        return None;
    };
    let (sums, left, right) = (it.registers(0)?, it.registers(1)?, it.register(2)?);
    let flags: Vec<_> =
        (3..it.operands.len()).map(|place| constant(it, place)).collect::<Option<_>>()?;
    let (adds, flips_left, flips_right) = match (left.len(), &flags[..]) {
        (4, &[adds, 1, 1, right]) => (adds == 1, false, right == 1),
        (1, &[adds, 1, 1, left, right]) => (adds == 1, left == 1, right == 1),
        _ => return None,
    };
    (other == Some((float, 1)) && columns.is_multiple_of(8) && sums.len() == columns / 2)
        .then_some(())?;
    Some(Action::Aligned(Box::new(move |warp, spaces, _| {
        require!(warp.under_way.is_fenced, "no `wgmma.fence` has come before it");
        warp.under_way.has_open_group = true;
        let mut rows = [[0.0; DEPTH]; 16];
        if let [descriptor] = left[..] {
            let left = Described::new(&warp.registers[descriptor], flips_left)?;
            for (row, terms) in rows.iter_mut().enumerate() {
                *terms = left.line(warp, spaces, warp.first_thread / WARP % 4 * 16 + row, float)?;
            }
        } else {
            rows = lines(warp, &left, 2, Element::Half(float)).map(|row| from_fn(|term| row[term]));
        }
        let right = Described::new(&warp.registers[right], flips_right)?;
        let right = (0..columns).map(|column| right.line(warp, spaces, column, float));
        let right = right.collect::<Outcome<Vec<_>>>()?;
        for (index, &register) in sums.iter().enumerate() {
            for (lane, bits) in warp.registers[register].iter_mut().enumerate() {
                let row = &rows[lane / 4 + index / 2 % 2 * 8];
                let column = &right[index / 4 * 8 + lane % 4 * 2 + index % 2];
                let sum: f64 = row.iter().zip(column).map(|(a, b)| a * b).sum();
                *bits = Float::F32.nearest(sum + if adds { Float::F32.widen(*bits) } else { 0.0 });
            }
        }
        Ok(())
    })))
}
