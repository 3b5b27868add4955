//! gzip and Zstandard, known by their first bytes and not by a file's name.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;

/// A Zstandard frame takes as much memory as the window that it declares. `zstd --long` and
/// `--ultra` declare 2^27 bytes.
const WINDOW_LOG: u32 = 29;
/// Large dumps are made with `--long=31`, the format's most,
const LARGE_WINDOW_LOG: u32 = if usize::BITS < 64 { 30 } else { 31 };
/// which a smaller file than this has no use for.
const LARGE_FILE: u64 = 16 << 20;

/// The content of `raw`, a file of `size` bytes, through all its members or frames if it is compressed.
pub(super) fn decompressed<'a>(
    raw: impl Read + Send + 'a,
    size: u64,
) -> io::Result<Box<dyn Read + Send + 'a>> {
    let mut raw = BufReader::with_capacity(64 << 10, raw);
    Ok(match raw.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(Named("gzip", MultiGzDecoder::new(raw))),
        // The second is a skippable frame, which `pzstd` writes first.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(raw)?;
            let window_log = if size < LARGE_FILE { WINDOW_LOG } else { LARGE_WINDOW_LOG };
            decoder.window_log_max(window_log)?;
            Box::new(Named("Zstandard", decoder))
        }
        _ => Box::new(raw),
    })
}

/// A decoder whose errors name its format.
struct Named<R>(&'static str, R);

impl<R: Read> Read for Named<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.read(buffer).map_err(|error| match error.raw_os_error() {
            Some(_) => error,
            // The library gives its errors as text alone.
            None if error.to_string().contains("too much memory") => io::Error::other(format!(
                "its Zstandard window is over the limit of {} MiB, or {} GiB in a file of {} MiB; \
                 unpack it with `zstd -d --long=31`",
                1 << (WINDOW_LOG - 20),
                1 << (LARGE_WINDOW_LOG - 30),
                LARGE_FILE >> 20
            )),
            None => io::Error::other(format!("the {} data is cut or damaged: {error}", self.0)),
        })
    }
}
