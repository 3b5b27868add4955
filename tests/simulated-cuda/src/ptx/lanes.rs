//! Instructions between the lanes of a warp.

use std::array::from_fn;

use super::decode::Decoder;
use super::warp::{Action, Mask, UNDEFINED};
use crate::card::WARP;

pub fn decode(name: &str, it: &mut Decoder) -> Option<Action> {
    let first = it.register(0)?;
    if name == "activemask" {
        it.one_of(&["b32"])?;
        return Some(Action::Plain(Box::new(move |warp, _, active| {
            warp.set(first, active, &[active.into(); WARP]);
            Ok(())
        })));
    }
    it.one_of(&["sync"])?;
    let members = it.register(it.operands.len() - 1)?;
    Some(match name {
        "bar" if it.flag("warp") => Action::Together(
            members,
            Box::new(|warp, spaces, _| {
                spaces.shared.warp_barrier(warp.first_thread / WARP);
                Ok(())
            }),
        ),
        "vote" => {
            let result: fn(Mask, Mask) -> Mask = match it.one_of(&["all", "any", "ballot"])? {
                "all" => |votes, active| (votes == active).into(),
                "any" => |votes, _| (votes != 0).into(),
                _ => |votes, _| votes,
            };
            let (_, predicate) = (it.integer()?, it.register(1)?);
            Action::Together(
                members,
                Box::new(move |warp, _, active| {
                    let result = result(warp.ballot(predicate) & active, active);
                    warp.set(first, active, &[result.into(); WARP]);
                    Ok(())
                }),
            )
        }
        "shfl" => {
            let source = source_lane(it.one_of(&["up", "down", "bfly", "idx"])?);
            it.one_of(&["b32"])?;
            let [a, b, c] = [it.register(1)?, it.register(2)?, it.register(3)?];
            Action::Together(
                members,
                Box::new(move |warp, _, active| {
                    let [a, b, c] = [a, b, c].map(|register| &warp.registers[register]);
                    let values = from_fn(|lane| match source(lane as i64, b[lane], c[lane]) {
                        other if active >> other & 1 == 1 => a[other],
                        _ => UNDEFINED,
                    });
                    warp.set(first, active, &values);
                    Ok(())
                }),
            )
        }
        _ => return None,
    })
}

/// From a lane and its operands b and c, the lane that it reads. `c` has the clamp in its low byte,
/// and in the next the mask that cuts the warp into segments.
fn source_lane(mode: &str) -> impl Fn(i64, u64, u64) -> usize + use<> {
    let mode = mode.as_bytes()[0];
    move |lane, b, c| {
        let [b, clamp, segment] = [b, c, c >> 8].map(|field| (field & 31) as i64);
        let (least, most) = (lane & segment, lane & segment | clamp & !segment);
        let (other, is_in_range) = match mode {
            b'u' => (lane - b, lane - b >= most),
            b'd' => (lane + b, lane + b <= most),
            b'b' => (lane ^ b, lane ^ b <= most),
            _ => (least | b & !segment, least | b & !segment <= most),
        };
        (if is_in_range { other } else { lane }) as usize
    }
}
