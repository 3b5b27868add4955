//! Takes plotly.js out of the `plotly` crate, which hands it out only together with 2 MB of MathJax.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let tags = plotly::Plot::offline_js_sources();
    let script = tags
        .split("</script>")
        .filter_map(|tag| Some(tag.split_once('>')?.1))
        .find(|script| script.starts_with("/**\n* plotly.js"))
        .ok_or_else(|| io::Error::other("the plotly crate no longer embeds plotly.js"))?;
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    fs::write(out.join("plotly.min.js"), script)
}
