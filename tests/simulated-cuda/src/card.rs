//! The machine that the library poses as, which the environment describes.

use std::env;
use std::sync::LazyLock;

pub const WARP: usize = 32;
pub const MOST_THREADS: u32 = 1024;
pub const LARGEST_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const LARGEST_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
/// A kernel must ask for more shared memory than this.
pub const DEFAULT_SHARED: usize = 48 << 10;

pub struct Card {
    pub name: &'static str,
    /// The compute capability: 80 is sm_80.
    pub capability: u32,
    pub memory: usize,
    /// The most for one block.
    pub shared: usize,
    pub multiprocessors: u32,
}

pub const T4: Card = Card {
    name: "Simulated T4",
    capability: 75,
    memory: 15 << 30,
    shared: 64 << 10,
    multiprocessors: 40,
};
pub const A100: Card = Card {
    name: "Simulated A100",
    capability: 80,
    memory: 40 << 30,
    shared: 163 << 10,
    multiprocessors: 108,
};
pub const H100: Card = Card {
    name: "Simulated H100",
    capability: 90,
    memory: 80 << 30,
    shared: 227 << 10,
    multiprocessors: 132,
};

/// `SIMULATED_CUDA_CARDS`, such as `t4,h100`.
pub static CARDS: LazyLock<Vec<&Card>> = LazyLock::new(|| {
    let names = env::var("SIMULATED_CUDA_CARDS").unwrap_or_default();
    let card = |name| match name {
        "t4" => &T4,
        "a100" => &A100,
        "h100" => &H100,
        _ => panic!("SIMULATED_CUDA_CARDS names `{name}`, and not t4, a100 or h100"),
    };
    names.split_terminator(',').map(card).collect()
});

/// `SIMULATED_CUDA_DRIVER`, as `cuDriverGetVersion` gives it: 12080 is CUDA 12.8.
pub static DRIVER: LazyLock<u32> = LazyLock::new(|| {
    env::var("SIMULATED_CUDA_DRIVER").map_or(13050, |text| text.parse().expect("a driver's number"))
});

/// The newest PTX that a driver reads, by the table in the ISA's release notes: 87 is 8.7.
pub fn newest_ptx(driver: u32) -> u32 {
    match (driver / 1000, driver % 1000 / 10) {
        (12, minor @ 6..) => 79 + minor,
        (major, minor) => (major - 4) * 10 + minor,
    }
}

#[test]
fn drivers_read_the_ptx_of_their_release() {
    let drivers = [11080, 12000, 12050, 12060, 12080, 12090, 13000, 13020];
    assert_eq!(drivers.map(newest_ptx), [78, 80, 85, 85, 87, 88, 90, 92]);
}
