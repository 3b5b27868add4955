//! How positions are encoded.

use crate::reader::{Bounds, Reader};
use crate::{Error, Positions};

pub(super) fn read(keys: &mut Reader, hidden: usize, heads: usize) -> Result<Positions, Error> {
    #[derive(Clone, Copy)]
    enum Kind {
        Learned,
        Rotary,
        Sinusoidal,
        Alibi,
        None,
    }
    let kinds = [
        ("learned", Kind::Learned),
        ("rotary", Kind::Rotary),
        ("sinusoidal", Kind::Sinusoidal),
        ("alibi", Kind::Alibi),
        ("none", Kind::None),
    ];
    match keys.choice("pos_emb", &kinds)?.unwrap_or(Kind::Learned) {
        Kind::Learned => Ok(Positions::Learned),
        Kind::Rotary => rotary(keys, hidden / heads),
        Kind::Sinusoidal if !hidden.is_multiple_of(2) => {
            let origin = keys.config.origin("hidden_size");
            Err(keys.error(
                "pos_emb",
                format!("sinusoidal positions need an even width, and {origin} is {hidden}"),
            ))
        }
        Kind::Sinusoidal => Ok(Positions::Sinusoidal),
        Kind::Alibi => Ok(Positions::Alibi),
        Kind::None => Ok(Positions::None),
    }
}

fn rotary(keys: &mut Reader, head_size: usize) -> Result<Positions, Error> {
    let base = keys.number("rotary_emb_base", Bounds::Positive)?.unwrap_or(10_000.0);
    let share = keys.number("rotary_pct", Bounds::Fraction)?.unwrap_or(1.0);
    let dims = (head_size as f64 * share) as usize;
    if dims == 0 || !dims.is_multiple_of(2) {
        let problem = format!(
            "{share} of a head of {head_size} (`hidden_size` / `num_attention_heads`) is {dims}, \
             but rotary positions need an even number of dimensions, at least 2"
        );
        return Err(keys.error_after(
            &["hidden_size", "num_attention_heads"],
            "rotary_pct",
            problem,
        ));
    }
    Ok(Positions::Rotary { dims, base })
}
