//! Choosing the tiles that threads take. Large ones pack less, and small ones share out better.

use super::{BLOCK_COLUMNS, PANEL_ROWS};

/// This keeps a thread's sums to half a megabyte, where they outlive a pass.
const TALLEST_KEPT: usize = 528;
const HEIGHTS: [usize; 9] = [1056, 528, 384, 264, 192, 132, 96, 48, 24];
const WIDTHS: [usize; 4] = [BLOCK_COLUMNS, 192, 128, 64];

/// Packing one value takes about as long as this many multiply-adds.
const PACKING: f64 = 6.0;
/// And waking other threads as long as this many.
const HANDOVER: f64 = 200_000.0;
/// Threads do not keep pace, so the last ends about this much of a tile after the others.
const STRAGGLING: f64 = 0.25;

/// Products of one shape.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub products: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

/// Cuts `size` into equal parts of about `limit` at most, in multiples of `unit`.
fn part_length(size: usize, limit: usize, unit: usize) -> usize {
    size.div_ceil(size.div_ceil(limit)).next_multiple_of(unit)
}

impl Work {
    /// The height and width that should finish soonest, where one pass sums `pass_depth` terms.
    pub fn best_tile(self, threads: usize, panel_columns: usize, pass_depth: usize) -> [usize; 2] {
        let tallest = if self.depth > pass_depth { TALLEST_KEPT } else { usize::MAX };
        let heights = HEIGHTS.map(|limit| part_length(self.rows, limit.min(tallest), PANEL_ROWS));
        let widths = WIDTHS.map(|limit| part_length(self.columns, limit, panel_columns));
        let tiles = heights.into_iter().flat_map(|height| widths.map(|width| [height, width]));
        let times = tiles.map(|tile| (self.time(tile, threads), tile));
        times.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are sizes to choose from").1
    }

    fn count(self, [height, width]: [usize; 2]) -> usize {
        self.products * self.rows.div_ceil(height) * self.columns.div_ceil(width)
    }

    /// In multiply-adds of one thread.
    fn time(self, tile: [usize; 2], threads: usize) -> f64 {
        let [height, width] = tile.map(|size| size as f64);
        let each = self.depth as f64 * (height * width + PACKING * (height + width));
        match self.count(tile) {
            count if count == 1 || threads == 1 => count as f64 * each,
            count => (count.div_ceil(threads) as f64 + STRAGGLING) * each + HANDOVER,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layers_products_keep_many_cores_busy() {
        for [rows, depth, columns] in [[1024, 768, 768], [1024, 768, 3072], [768, 1024, 768]] {
            let work = Work { products: 1, rows, columns, depth };
            for threads in [1, 2, 3, 8, 12, 32, 64, 96] {
                for panel_columns in [16, 64] {
                    let tile = work.best_tile(threads, panel_columns, 1024);
                    let turns = work.count(tile).next_multiple_of(threads);
                    let busy = (rows * columns) as f64 / (turns * tile[0] * tile[1]) as f64;
                    assert!(busy > 0.85, "{work:?} on {threads} threads: {tile:?}, {busy}");
                }
            }
        }
    }

    #[test]
    fn a_tiny_product_stays_on_one_thread() {
        let work = Work { products: 1, rows: 48, columns: 64, depth: 32 };
        assert_eq!(work.count(work.best_tile(64, 16, 256)), 1);
    }
}
