//! `neox8 generate`, which also takes the keys of upstream's `generate.py`.

mod args;
mod samples_file;

use std::io::{self, BufRead, IsTerminal, Write};
use std::path::{Path, PathBuf};

use neox_config::{Generation, Prompts};
use neox_infer::{Generator, Progress, read_prompt, split_prompts};

pub use args::GenerateArgs;
use args::Request;
use samples_file::SamplesFile;

use crate::output::{Failure, note, partial_result};

/// Upstream's default for `sample_output_file`.
const SAMPLES_FILE: &str = "samples.txt";

pub fn run(args: GenerateArgs) -> Result<(), Failure> {
    let Request { pretrained, placement, prompt, generation } = args.resolve()?;
    let Generation { prompts, prompt_end, samples, output, mut decoding, notes, .. } = generation;
    notes.iter().for_each(note);
    let from_file = match &prompts {
        Prompts::File(path) => read_prompts(path, &prompt_end, output.as_deref())?,
        _ => Vec::new(),
    };
    // At positions that it never trained at, a model gives nonsense.
    let learnt = pretrained.learnt_length().filter(|_| decoding.max_length.is_none());
    decoding.max_length = decoding.max_length.or(learnt);
    let why = learnt
        .map_or("", |_| ", the length that the run trained at; --set seq_length=N goes past it");
    let tokenizer = pretrained.tokenizer()?;
    let (model, _) = placement.load(&pretrained)?;
    let mut generator = Generator::new(&model, &tokenizer, decoding);

    // Every prompt is checked before the first is worked on.
    let interactive = prompts == Prompts::Interactive;
    let output = output.or((prompt.is_none() && !interactive).then(|| PathBuf::from(SAMPLES_FILE)));
    let explain = |error| match error {
        neox_infer::Error::PromptTooLong { .. } => format!("{error}{why}"),
        _ => error.to_string(),
    };
    let refuse =
        |place: String| move |error| Failure::BadInput(format!("{place}: {}", explain(error)));
    let prompts: Box<dyn Iterator<Item = String>> = match prompts {
        Prompts::Unconditional => {
            let prompt = prompt.unwrap_or_default();
            generator.encode(&prompt).map_err(refuse("--prompt".to_owned()))?;
            Box::new((0..samples).map(move |_| prompt.clone()))
        }
        Prompts::File(path) => {
            for (number, prompt) in (1..).zip(&from_file) {
                let place = format!("{}, prompt {number}", path.display());
                generator.encode(prompt).map_err(refuse(place))?;
            }
            Box::new(from_file.into_iter())
        }
        Prompts::Interactive => Box::new(std::iter::empty()),
    };

    let mut file = output.map(SamplesFile::create).transpose()?;
    // A pipe gets exactly the generated text; a terminal gets the prompt too, and no control
    // character that it would obey.
    let terminal = io::stdout().is_terminal();
    let obeyed = |c: char| terminal && c.is_control() && !matches!(c, '\n' | '\t');
    let show = |text: &str| partial_result(text.replace(obeyed, "\u{fffd}"));
    let mut report = |progress: neox_infer::Result<Progress>| -> Result<(), Failure> {
        match progress {
            Ok(Progress::Began(prompt)) if terminal && !interactive => show(&prompt),
            Ok(Progress::Began(_)) => {}
            Ok(Progress::Grew(text)) => show(&text),
            Ok(Progress::Ended(completion)) => {
                show("\n");
                completion.message.iter().for_each(|message| note(format_args!("{message}{why}")));
                file.as_mut().map(|file| file.append(&completion)).transpose()?;
            }
            // Only a typed prompt can still be too long, and the next may do.
            Err(error @ neox_infer::Error::PromptTooLong { .. }) => match io::stdin().is_terminal()
            {
                true => note(explain(error)),
                false => return Err(Failure::BadInput(explain(error))),
            },
            Err(error) => return Err(error.into()),
        }
        Ok(())
    };
    if !interactive {
        return generator.generate(prompts).try_for_each(report);
    }
    // One at a time: the next prompt may not come until this one has its answer.
    let mut input = typed_text();
    while let Some(prompt) = ask(&mut input, &prompt_end)? {
        generator.generate([prompt]).try_for_each(&mut report)?;
    }
    Ok(())
}

fn read_prompts(
    path: &Path,
    prompt_end: &str,
    output: Option<&Path>,
) -> Result<Vec<String>, Failure> {
    let refuse = |problem: &str| Failure::BadInput(format!("{}: {problem}", path.display()));
    let text = neox_data::read_text(path)?;
    let output = output.unwrap_or(Path::new(SAMPLES_FILE));
    if matches!((path.canonicalize(), output.canonicalize()), (Ok(a), Ok(b)) if a == b) {
        return Err(refuse("the results would go to this file too; name another with --output"));
    }
    let prompts = split_prompts(&text, prompt_end);
    if prompts.is_empty() { Err(refuse("there is no prompt in it")) } else { Ok(prompts) }
}

/// A pipe is read as a file is. Looking for a terminal's encoding would wait past a short line.
fn typed_text() -> Box<dyn BufRead> {
    let stdin = io::stdin().lock();
    if stdin.is_terminal() { Box::new(stdin) } else { Box::new(neox_data::decode_text(stdin)) }
}

fn ask(input: &mut impl BufRead, prompt_end: &str) -> Result<Option<String>, Failure> {
    if io::stdin().is_terminal() {
        let _ = write!(io::stderr(), ">>> ");
    }
    read_prompt(input, prompt_end)
        .map_err(|error| Failure::BadInput(format!("cannot read a prompt: {error}")))
}
