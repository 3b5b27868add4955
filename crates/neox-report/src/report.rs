//! From the folders that a user names to the runs of one page.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::run::Run;
use crate::{Comparison, Error};

/// A page's title ends within this many bytes.
const TITLE_WITHIN: u64 = 64 << 10;

/// The runs that one page shows.
pub struct Report {
    pub(crate) title: String,
    pub(crate) runs: Vec<Run>,
    pub(crate) comparisons: Vec<Comparison>,
    /// If the runs are the variants of one comparison, the place of each one's baseline.
    pub(crate) baselines: Option<Vec<usize>>,
}

impl Report {
    /// Where the page of `folder` goes: `report.html`, or `report-1.html` and so on if that is a
    /// file that neox8 did not write.
    pub fn page_in(folder: &Path) -> PathBuf {
        let is_ours = |page: &PathBuf| {
            let start = File::open(page).and_then(|file| {
                let mut start = Vec::new();
                file.take(TITLE_WITHIN).read_to_end(&mut start).map(|_| start)
            });
            start.is_ok_and(|start| String::from_utf8_lossy(&start).contains(" · neox8</title>"))
        };
        let others = (1..=u64::MAX).map(|number| format!("report-{number}.html"));
        let mut pages =
            ["report.html".to_owned()].into_iter().chain(others).map(|it| folder.join(it));
        pages.find(|page| !page.is_file() || is_ours(page)).expect("a folder is finite")
    }

    /// Reads run folders, and comparisons' folders, which stand for all of their variants.
    pub fn read(folders: &[impl AsRef<Path>]) -> Result<Self, Error> {
        let folders: Vec<_> = folders.iter().map(AsRef::as_ref).collect();
        let (names, alone) = (short_names(&folders), folders.len() == 1);
        let (mut runs, mut comparisons) = (Vec::new(), Vec::new());
        for (&folder, name) in folders.iter().zip(&names) {
            if !folder.is_dir() {
                let problem = match folder.exists() {
                    true => "it is a file; name the run's folder",
                    false => "there is no such folder",
                };
                return Err(Error::read(folder, problem));
            } else if let Some(comparison) = Comparison::read(folder)? {
                let prefix = if alone { String::new() } else { format!("{name}: ") };
                for variant in &comparison.variants {
                    let name = format!("{prefix}{}", variant.name);
                    runs.push(Run::read(name, &folder.join(&variant.folder))?);
                }
                comparisons.push(comparison);
            } else if Run::is_in(folder) {
                runs.push(Run::read(name.clone(), folder)?);
            } else {
                let problem = "it holds no metrics.jsonl and no comparison.json; \
                               name the folder that was given to --out or `log_dir`";
                return Err(Error::read(folder, problem));
            }
        }
        let only = comparisons.first().filter(|_| alone);
        let baselines = only.map(|it| it.variants.iter().map(|it| it.baseline).collect());
        Ok(Self { title: names.join(", "), runs, comparisons, baselines })
    }

    /// What the page leaves out because it could not be read. The page says so too.
    pub fn notices(&self) -> impl Iterator<Item = &str> {
        self.runs.iter().flat_map(|run| &run.notices).map(String::as_str)
    }
}

/// The last parts of each path, as few as tell the different ones apart.
fn short_names(folders: &[&Path]) -> Vec<String> {
    let whole = |folder: &&Path| match folder.file_name() {
        Some(_) => folder.to_path_buf(),
        None => folder.canonicalize().unwrap_or(folder.to_path_buf()),
    };
    let paths: Vec<_> = folders.iter().map(whole).collect();
    let name = |path: &PathBuf| {
        let parts: Vec<_> = path.components().collect();
        let mut tails = (0..parts.len()).rev().map(|start| PathBuf::from_iter(&parts[start..]));
        let is_own = |tail: &PathBuf| paths.iter().all(|it| it == path || !it.ends_with(tail));
        tails.find(is_own).unwrap_or(path.clone()).display().to_string()
    };
    paths.iter().map(name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_named_by_as_much_of_their_paths_as_differs() {
        let folders = ["/x/a/logs", "/x/b/logs/", "runs/first", "logs"].map(Path::new);
        assert_eq!(short_names(&folders), ["a/logs", "b/logs", "first", "logs"]);
    }
}
