//! What is written for TensorBoard.

use crate::reader::Reader;
use crate::{Error, TensorBoard};

pub(super) fn read(keys: &mut Reader) -> Result<Option<TensorBoard>, Error> {
    let folder = keys.path("tensorboard_dir")?;
    keys.effective_if(folder.is_some(), |keys| {
        let gradient_norms = keys.flag("log_grad_norm")?;
        let gradient_zeros = keys.flag("log_grad_pct_zeros")?;
        let parameter_norms = keys.flag("log_param_norm")?;
        Ok(folder.map(|folder| TensorBoard {
            folder,
            gradient_norms,
            gradient_zeros,
            parameter_norms,
        }))
    })
}
