//! Opens a page in headless Chromium, and says what it drew.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use serde::Deserialize;

/// Runs once the page has nothing left to do, and leaves its findings in the DOM.
const PROBE: &str = r#"<script>setTimeout(() => {
  const texts = (root, selector) => [...root.querySelectorAll(selector)].map((it) => it.textContent);
  const figures = [...document.querySelectorAll("figure")].map((figure) => ({
    title: figure.querySelector("h3").textContent,
    shapes: [...figure.querySelectorAll(".plot .trace path")].filter((path) => {
      const { width, height } = path.getBoundingClientRect();
      return width + height > 0;
    }).length,
    axes: texts(figure, ".xtitle, .ytitle"),
    legend: texts(figure, ".legendtext"),
    ticks: texts(figure, ".ytick text"),
  }));
  const findings = { figures, texts: texts(document, "h1, td, li"), links: texts(document, "a[href], text a, img") };
  const escaped = (letter) => "\\u" + letter.charCodeAt(0).toString(16).padStart(4, "0");
  document.body.textContent = "FINDINGS" + JSON.stringify(findings).replace(/[<>&\xa0]/g, escaped);
}, 20000)</script>"#;

#[derive(Debug, Deserialize)]
pub struct Seen {
    pub figures: Vec<Figure>,
    /// Of the heading, the tables' cells and the warnings.
    pub texts: Vec<String>,
    pub links: Vec<String>,
    /// Messages of every level, uncaught exceptions and refused requests.
    #[serde(skip)]
    pub console: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub struct Figure {
    pub title: String,
    /// Lines, marks and bars that take up room.
    pub shapes: usize,
    pub axes: Vec<String>,
    pub legend: Vec<String>,
    /// The labels along the vertical axis.
    pub ticks: Vec<String>,
}

impl Seen {
    pub fn figure(&self, title: &str) -> &Figure {
        self.figures.iter().find(|figure| figure.title == title).expect(title)
    }

    /// What is wrong with a page that should have every plot.
    pub fn faults(&self) -> Vec<String> {
        let blank = self.figures.iter().filter(|it| it.shapes == 0 || it.axes.is_empty());
        let blank = blank.map(|figure| format!("{} is not drawn", figure.title));
        let links = self.links.iter().map(|text| format!("a link or image: {text}"));
        blank.chain(links).chain(self.console.iter().cloned()).collect()
    }
}

/// Shows `html` from a file in `scratch`. No name resolves, so nothing can come from a network.
pub fn open(html: &str, scratch: &Path) -> Seen {
    let page = scratch.join("probed.html");
    fs::write(&page, format!("{html}{PROBE}")).unwrap();
    let browser = env::var("CHROMIUM").unwrap_or("chromium".to_owned());
    let output = Command::new(&browser)
        .args(["--headless", "--no-sandbox", "--disable-gpu", "--no-first-run"])
        .args(["--disable-background-networking", "--disable-component-update"])
        .args(["--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1280,900"])
        // Virtual time stands still while the page works, and jumps when it waits.
        .args(["--virtual-time-budget=30000", "--dump-dom", "--enable-logging=stderr"])
        .arg(format!("--user-data-dir={}", scratch.join("profile").display()))
        .arg(format!("file://{}", page.display()))
        .output()
        .unwrap_or_else(|error| panic!("cannot run {browser}; CHROMIUM names another: {error}"));
    let [dom, log] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    let findings =
        dom.split_once("<body>FINDINGS").and_then(|(_, rest)| rest.split_once("</body>"));
    let (findings, _) = findings.unwrap_or_else(|| panic!("the page did not finish:\n{log}"));
    let console = log.lines().filter(|line| line.contains(":CONSOLE")).map(str::to_owned);
    Seen { console: console.collect(), ..serde_json::from_str(findings).unwrap() }
}
