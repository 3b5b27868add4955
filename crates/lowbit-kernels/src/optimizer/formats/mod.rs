//! The codecs of the quantised state formats. Each has, for the host:
//!
//! - `advance`, which takes a tile's moments through a rule;
//! - `decode`, which gives the monitor one moment's block, from a byte for each code.
//!
//! For CubeCL, its module `cube` has `decode` and `encode` for one value, and `scales` for a block.

mod dynamic;
pub mod log_span;

use lowbit_spec::StateFormat;
use lowbit_spec::rules::ConstFormula;

use super::host::tile::Tile;
use super::layout::Moment;
use crate::host::cpu::Cpu;

macro_rules! codecs {
    ($($file:ident: $($format:ident),+;)+) => { pastey::paste! {
        pub fn advance<R: ConstFormula>(state: StateFormat, cpu: impl Cpu, tile: Tile) {
            match state {
                StateFormat::Float32 => cpu.run(#[inline(always)] || tile.float::<R>()),
                $($(StateFormat::$format)|+ => $file::advance::<R>(cpu, tile),)+
                _ => unimplemented!("{state} has no codec"),
            }
        }

        /// `scales` begin with the moment's own.
        pub fn decode(moment: Moment, codes: &[u8], scales: &[f32], values: &mut [f32]) {
            match moment.state {
                $($(StateFormat::$format)|+ => $file::decode(moment, codes, scales, values),)+
                state => unimplemented!("{state} has no codec"),
            }
        }

        #[cfg(feature = "cubecl")]
        pub mod cube {
            use super::*;
            use crate::cube::*;

            #[derive(Clone, Copy)]
            enum Codec { $([<$file:camel>]),+ }

            fn codec(moment: Moment) -> Codec {
                match moment.state {
                    $($(StateFormat::$format)|+ => Codec::[<$file:camel>],)+
                    state => unimplemented!("{state} has no codec"),
                }
            }

            /// `stride` is that of the block's log span, if it has one.
            #[cube]
            pub fn decode(
                map: &LinearView<'_, u32>, code: u32, scale: f32, stride: u32, #[comptime] moment: Moment,
            ) -> f32 {
                let codec = comptime![codec(moment)];
                match codec { $(Codec::[<$file:camel>] => [<$file>]::cube::decode(map, code, scale, stride, moment)),+ }
            }

            /// From each unit's `slots` values: the block's scale, the factor that encodes by it, and
            /// the far end of its log span, if it has one.
            #[cube]
            pub fn scales(
                values: &Array<f32>, epsilon: f32,
                #[comptime] slots: usize, #[comptime] warp: usize, #[comptime] moment: Moment,
            ) -> (f32, f32, f32) {
                let codec = comptime![codec(moment)];
                match codec { $(Codec::[<$file:camel>] => [<$file>]::cube::scales(values, epsilon, slots, warp, moment)),+ }
            }

            /// `draw` is the threshold of stochastic rounding.
            #[cube]
            pub fn encode(
                map: &LinearView<'_, u32>, value: f32, scale: f32, factor: f32, draw: u32,
                #[comptime] moment: Moment,
            ) -> u32 {
                let codec = comptime![codec(moment)];
                match codec { $(Codec::[<$file:camel>] => [<$file>]::cube::encode(map, value, scale, factor, draw, moment)),+ }
            }
        }
    }};
}

// A new format is a file, a line here, and its declaration in lowbit-spec.
codecs! {
    dynamic: Dynamic8;
    log_span: LogSpan8, LogSpan4;
}
