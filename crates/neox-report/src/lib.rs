//! One self-contained HTML page of plots from run folders.
