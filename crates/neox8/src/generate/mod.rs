//! `neox8 generate`, which also takes the keys of upstream's `generate.py`.

mod args;
mod conversation;
mod printer;
mod prompts_file;

use std::io::{self, BufRead, IsTerminal, Write};
use std::path::PathBuf;

use neox_config::{Generation, Prompts};
use neox_data::Prompter;
use neox_infer::{Generator, Prompt, read_prompt};

pub use args::GenerateArgs;
use args::Request;
use conversation::Conversation;
use printer::Printer;
use prompts_file::PromptsFile;

use crate::output::{Failure, note};
use crate::results_file::{ResultsFile, keep_apart};

/// Upstream's default for `sample_output_file`.
const SAMPLES_FILE: &str = "samples.txt";
/// An answer ends by itself, and upstream's 64 tokens would cut many short.
const ANSWER_TOKENS: usize = 512;

pub fn run(args: GenerateArgs) -> Result<(), Failure> {
    let Request { pretrained, placement, prompt, prompting, generation, has_length } =
        args.resolve()?;
    let Generation { prompts, prompt_end, samples, output, mut decoding, notes, .. } = generation;
    notes.iter().for_each(note);
    let interactive = prompts == Prompts::Interactive;
    let output = output.or((prompt.is_none() && !interactive).then(|| PathBuf::from(SAMPLES_FILE)));
    let tokenizer = pretrained.tokenizer()?;
    let fields = prompting.fields(&pretrained, &tokenizer)?;
    let prompter = Prompter::new(&tokenizer, &fields.form);
    let is_in_form = prompting.chat
        || prompter.chats()
        || fields.form.system.is_some()
        || fields.form.prompt_template.is_some();

    // Each prompt with its ids, and whether the texts are answers.
    let (asked, answers) = match (&prompts, prompt) {
        (Prompts::Interactive, _) => (Vec::new(), is_in_form),
        (Prompts::File(path), _) => {
            output.iter().try_for_each(|output| keep_apart(output, path, "--output"))?;
            let file = PromptsFile::read(path, &prompt_end, &fields, &tokenizer)?;
            let asked = file.questions.into_iter().map(|it| (it.prompt, it.ids));
            (asked.collect(), is_in_form || file.has_records)
        }
        (_, Some(prompt)) => (vec![(prompt.clone(), prompter.prompt(&prompt)?)], is_in_form),
        (_, None) => (vec![(String::new(), tokenizer.encode_prompt("")?)], false),
    };
    if answers {
        decoding.stop_strings.push(prompter.end_of_turn()?.to_owned());
        decoding.max_tokens = if has_length { decoding.max_tokens } else { ANSWER_TOKENS };
    }
    // At positions that it never trained at, a model gives nonsense.
    let learnt = pretrained.learnt_length().filter(|_| decoding.max_length.is_none());
    decoding.max_length = decoding.max_length.or(learnt);
    let why = learnt
        .map_or("", |_| ", the length that the run trained at; --set seq_length=N goes past it");
    let ((model, _), max_tokens) = (placement.load(&pretrained)?, decoding.max_tokens);
    let mut generator = Generator::new(&model, &tokenizer, decoding);

    // Every prompt is checked before the first is worked on.
    for (number, (_, ids)) in (1..).zip(&asked) {
        generator.check(ids).map_err(|error| {
            Failure::BadInput(match &prompts {
                Prompts::File(path) => format!("{}, prompt {number}: {error}{why}", path.display()),
                _ => format!("--prompt: {error}{why}"),
            })
        })?;
    }
    let file = output.map(|path| ResultsFile::create(path, "the results")).transpose()?;
    let mut printer = Printer { file, echoes: !interactive && !answers, answers, why };
    if interactive {
        let conversation =
            prompting.chat.then(|| Conversation::new(&prompter, generator.limit(), max_tokens));
        return interact(&mut generator, &prompter, conversation, &mut printer, &prompt_end);
    }
    let copies = if prompts == Prompts::Unconditional { samples as usize } else { 1 };
    let asked = asked.into_iter().map(|(text, ids)| Prompt::encoded(text, ids));
    printer
        .print(generator.generate(asked.flat_map(|it| std::iter::repeat_n(it, copies))))
        .map(drop)
}

/// One prompt at a time: the next may not come until this one has its answer.
fn interact(
    generator: &mut Generator,
    prompter: &Prompter,
    mut conversation: Option<Conversation>,
    printer: &mut Printer,
    prompt_end: &str,
) -> Result<(), Failure> {
    let mut input = typed_text();
    while let Some(prompt) = ask(&mut input, prompt_end)? {
        if conversation.is_some() && prompt.trim().is_empty() {
            continue;
        }
        let asked = conversation.as_ref().map(|it| it.ask(&prompt)).transpose()?;
        let ids =
            asked.as_ref().map_or_else(|| prompter.prompt(&prompt), |it| Ok(it.ids.clone()))?;
        if let Err(error) = generator.check(&ids) {
            // Someone at a keyboard can try a shorter one.
            let problem = format!("{error}{}", printer.why);
            if !io::stdin().is_terminal() {
                return Err(Failure::BadInput(problem));
            }
            note(problem);
            continue;
        }
        let answer = printer.print(generator.generate([Prompt::encoded(prompt, ids)]))?;
        if let Some((conversation, asked)) = conversation.as_mut().zip(asked) {
            conversation.remember(asked, &answer);
        }
    }
    Ok(())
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
