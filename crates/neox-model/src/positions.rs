//! Rotary tables, and where a batch's tokens stand in them.

use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::Device;
use burn_lowbit::nn::{RotaryTable, Sequences};
use neox_config::{Model, Rope};

/// A model's rotary tables. They grow with the longest sequence so far, and clones share them.
#[derive(Clone, Debug, Default)]
pub(crate) struct RotaryTables(Arc<Mutex<Tables>>);

#[derive(Debug, Default)]
struct Tables {
    rows: usize,
    usual: Option<RotaryTable>,
    windowed: Option<RotaryTable>,
}

/// The [`Sequences`] of a batch, for each of the model's rotary tables.
#[derive(Clone, Debug)]
pub(crate) struct Places {
    pub usual: Sequences,
    /// For blocks with a window, if those have a table of their own.
    pub windowed: Option<Sequences>,
}

impl RotaryTables {
    /// What `sequences` makes of each table, for a batch whose positions are all below `end`.
    ///
    /// # Panics
    /// If that is past the model's `max_positions`.
    pub fn places(
        &self,
        model: &Model,
        end: usize,
        device: &Device,
        sequences: impl Fn(Option<&RotaryTable>) -> Sequences,
    ) -> Places {
        let limit = model.max_positions;
        assert!(end <= limit, "{end} positions are more than the model's {limit}");
        let mut tables = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if tables.rows < end && model.rotary_dims() > 0 {
            let rows = model.rotary_rows(end);
            let table = |rope: Rope| {
                let frequencies: Vec<_> =
                    rope.frequencies(model.rotary_dims()).map(|it| it as f32).collect();
                RotaryTable::from_frequencies(rows, &frequencies, rope.magnitude() as f32, device)
            };
            *tables = Tables {
                rows,
                usual: model.rope().map(table),
                windowed: model.window_rope.map(table),
            };
        }
        Places {
            usual: sequences(tables.usual.as_ref()),
            windowed: tables.windowed.as_ref().map(|table| sequences(Some(table))),
        }
    }
}
