//! The files of one checkpoint.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::{fs, io};

use burn::module::Param;
use burn::tensor::Tensor;
use burn_lowbit::optim::Header;
use burn_lowbit::parameters::{ParameterVisitor, visit_parameters};
use burn_lowbit::{Lowbit, Parallel, Ranks};
use neox_data::{CONVENTION_FILES, Tokenizer};
use neox_model::GptNeox;

use super::disk::{remove_if_present, sync_file, sync_folder, unless_gone};
use super::manifest::{Checksum, Flaw, Manifest};
use super::names::{CONFIG, FROZEN, MANIFEST, MODEL, OPTIMIZER, REFERENCE, TOKENIZER};
use super::shared::SharedFile;
use super::tensors::{Deferred, TensorFile};
use super::{Description, Position, Reference, Retention};

/// Hidden, so that one left by a kill does not pass for a file of the user's.
const MANIFEST_DRAFT: &str = ".manifest.partial";

/// What is the same in every checkpoint of a run.
pub(super) struct Writer {
    pub description: Description,
    pub frozen: SharedFile,
    texts: Vec<(&'static str, String)>,
    reference: Option<Arc<Reference>>,
}

impl Writer {
    pub fn new(
        description: Description,
        config: &serde_json::Value,
        tokenizer: &Tokenizer,
        reference: Option<Arc<Reference>>,
    ) -> Self {
        let conventions = serde_json::Value::Object(tokenizer.conventions());
        let mut texts = vec![(CONFIG, format!("{config:#}\n"))];
        if let Some(json) = tokenizer.to_json() {
            texts.extend([(TOKENIZER, json), (CONVENTION_FILES[0], format!("{conventions:#}\n"))]);
        }
        Self { description, frozen: SharedFile::default(), texts, reference }
    }

    /// Writes a whole checkpoint to the folder `draft`, and syncs it. Returns the checksum of any
    /// frozen model.
    pub fn write(
        &mut self,
        draft: &Path,
        [weights, state]: &mut [TensorFile; 2],
        optimizer: Header,
        position: &Position,
        retention: Retention,
    ) -> io::Result<Option<Checksum>> {
        remove_if_present(draft)?;
        fs::create_dir(draft)?;
        let (mut files, mut frozen) = (BTreeMap::new(), None);
        if self.description.frozen.is_some() {
            let trained = optimizer.parameters.iter().filter(|(_, state)| state.is_some());
            let mut rest = weights.split_off(&trained.map(|(path, _)| path.clone()).collect());
            let checksum = frozen.insert(self.frozen.place(draft, &mut rest)?);
            files.insert(FROZEN.to_owned(), checksum.clone());
        }
        weights.write(&draft.join(MODEL))?;
        state.write(&draft.join(OPTIMIZER))?;
        let mut names = vec![MODEL, OPTIMIZER];
        for (name, text) in &self.texts {
            fs::write(draft.join(name), text)?;
            names.push(name);
        }
        if let Some(reference) = &self.reference {
            fs::write(draft.join(REFERENCE), reference.to_bytes())?;
            names.push(REFERENCE);
        }

        for name in names {
            sync_file(&draft.join(name))?;
            files.insert(name.to_owned(), Checksum::of(&draft.join(name))?);
        }
        let manifest = Manifest {
            format_version: self.description.format_version(&optimizer),
            position: position.clone(),
            retention: Some(retention),
            valid_loss: None,
            description: self.description.clone(),
            files,
            optimizer,
        };
        fs::write(draft.join(MANIFEST), manifest.to_bytes()?)?;
        sync_file(&draft.join(MANIFEST))?;
        sync_folder(draft).map(|()| frozen)
    }
}

/// Replaces the manifest of `folder` in one step, if `change` says that it has changed it. One that
/// is damaged or gone has nothing to amend.
pub(super) fn amend(folder: &Path, change: impl FnOnce(&mut Manifest) -> bool) -> io::Result<()> {
    let mut manifest = match Manifest::read(folder) {
        Ok(manifest) => manifest,
        Err(Flaw::Damaged(_)) => return Ok(()),
        Err(Flaw::Unreadable(problem)) => return Err(io::Error::other(problem)),
    };
    if !change(&mut manifest) {
        return Ok(());
    }
    let draft = folder.join(MANIFEST_DRAFT);
    unless_gone(
        fs::write(&draft, manifest.to_bytes()?)
            .and_then(|()| sync_file(&draft))
            .and_then(|()| fs::rename(&draft, folder.join(MANIFEST)))
            .and_then(|()| sync_folder(folder)),
    )
}

/// The weights and the optimizer's state, as one process would hold them.
pub(super) fn tensor_files(
    model: &GptNeox,
    optimizer: &Lowbit,
    ranks: &Arc<dyn Ranks>,
) -> [TensorFile; 2] {
    let parallel = Rc::new(optimizer.parallel().clone());
    let mut weights = Weights { tensors: Vec::new(), parallel, coded: HashSet::new() };
    for (parameter, weight) in model.coded_weights() {
        weights.tensors.extend(Deferred::coded(&parameter, weight, &weights.parallel));
        weights.coded.insert(parameter.path);
    }
    visit_parameters(model, &mut weights);
    let state = optimizer.whole_state().map(Deferred::state).collect();
    [weights.tensors, state].map(|tensors| TensorFile::new(tensors, ranks))
}

struct Weights {
    tensors: Vec<Deferred>,
    parallel: Rc<Parallel>,
    /// The paths of the matrices that are stored as codes.
    coded: HashSet<String>,
}

impl ParameterVisitor for Weights {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        if !self.coded.contains(path) {
            self.tensors.push(Deferred::floats(path, param, &self.parallel));
        }
    }
}
