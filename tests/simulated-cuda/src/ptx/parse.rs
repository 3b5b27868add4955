//! Cuts a module of one kernel into its variables and statements.

use std::collections::HashMap;

use crate::Outcome;

#[derive(Clone, Debug)]
pub enum Operand<'a> {
    /// A register, a number, a variable or a label.
    Word(&'a str),
    /// Also two predicates, as in `p|q`.
    Vector(Vec<&'a str>),
    /// A word and an offset.
    Address(&'a str, i64),
}

#[derive(Debug)]
pub struct Statement<'a> {
    pub text: &'a str,
    /// A predicate, and whether it must be true.
    pub guard: Option<(&'a str, bool)>,
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}

pub struct Variable<'a> {
    pub name: &'a str,
    pub space: &'a str,
    pub alignment: usize,
    /// 0 for dynamic shared memory.
    pub size: usize,
    pub initial: Vec<u8>,
}

#[derive(Default)]
pub struct Module<'a> {
    pub version: u32,
    pub target: &'a str,
    pub name: &'a str,
    pub required_block: Option<[u32; 3]>,
    pub variables: Vec<Variable<'a>>,
    pub body: Vec<Statement<'a>>,
    /// Each with the place of the statement that follows it.
    pub labels: HashMap<&'a str, usize>,
}

pub fn without_comments(text: &str) -> String {
    text.lines().flat_map(|line| [line.split("//").next().unwrap_or(line), "\n"]).collect()
}

/// The bits of an integer, or of a float in hexadecimal.
pub fn number(word: &str) -> Option<u64> {
    match word.get(..2) {
        Some("0x" | "0f" | "0d") => u64::from_str_radix(word[2..].trim_end_matches('U'), 16).ok(),
        _ => word.parse::<i128>().ok().map(|number| number as u64),
    }
}

fn cut<'a>(text: &'a str, mark: &str) -> Outcome<(&'a str, &'a str)> {
    let (before, after) = text.split_once(mark).ok_or(format!("the module lacks a `{mark}`"))?;
    Ok((before.trim(), after.trim()))
}

pub fn module(text: &str) -> Outcome<Module<'_>> {
    require!(!text.contains(".func"), "calls of functions are not simulated");
    let (version, rest) = cut(cut(text, ".version")?.1, ".target")?;
    let (target, rest) = cut(rest, ".address_size 64")?;
    let (variables, rest) = cut(rest, ".visible .entry")?;
    let (name, rest) = cut(rest, "(")?;
    let (parameters, rest) = cut(rest, ")")?;
    let (directives, body) = cut(rest, "{")?;

    let version = version.replace('.', "").parse().map_err(|_| "the version is no number")?;
    let mut module = Module { version, target, name, ..Module::default() };
    if !directives.is_empty() {
        let sizes = cut(directives, ".reqntid")?.1.split(',').flat_map(|it| it.trim().parse());
        let sizes = sizes.collect::<Vec<_>>().try_into();
        module.required_block = Some(sizes.map_err(|_| format!("unknown: {directives}"))?);
    }
    for text in variables.split(';').chain(parameters.split(',')).filter(|it| !it.trim().is_empty())
    {
        module.variables.push(variable(text)?);
    }
    for mut text in body.split(';') {
        loop {
            // Braces only scope names that are written before they are read.
            text = text.trim_start_matches(|it: char| it.is_whitespace() || "{}".contains(it));
            let label = text.split_once(':').filter(|(label, _)| label.starts_with('$'));
            let Some((label, rest)) = label else { break };
            module.labels.insert(label, module.body.len());
            text = rest;
        }
        match text.split_whitespace().next() {
            None | Some(".reg" | ".pragma") => {}
            Some(".local") => module.variables.push(variable(text)?),
            Some(_) => module.body.push(statement(text.trim_end())?),
        }
    }
    Ok(module)
}

fn variable(text: &str) -> Outcome<Variable<'_>> {
    let unknown = || format!("unknown declaration: {}", text.trim());
    let (declaration, values) = text.split_once('=').unwrap_or((text, ""));
    let words: Vec<_> = declaration.split_whitespace().filter(|&it| it != ".extern").collect();
    let [space, qualifiers @ .., name] = &words[..] else { return Err(unknown()) };
    let (name, count) = name.split_once('[').unwrap_or((name, "1]"));
    let bits =
        qualifiers.iter().find_map(|it| it.strip_prefix('.')?.get(1..)?.parse::<usize>().ok());
    let element = bits.ok_or_else(unknown)? / 8;
    // A pointer's `.align` is that of what it points to.
    let stated = qualifiers.iter().find_map(|it| it.parse().ok());
    let alignment = stated.filter(|_| !qualifiers.contains(&".ptr")).unwrap_or(element);
    let size = element * count.trim_end_matches(']').parse().unwrap_or(0);
    let mut initial = Vec::new();
    for value in values.split([',', '{', '}']).map(str::trim).filter(|it| !it.is_empty()) {
        initial.extend(&number(value).ok_or_else(unknown)?.to_le_bytes()[..element]);
    }
    initial.resize(size, 0);
    Ok(Variable { name, space: &space[1..], alignment, size, initial })
}

fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

fn statement(text: &str) -> Outcome<Statement<'_>> {
    let (guard, rest) = text.strip_prefix('@').map(first_word).unzip();
    let guard = guard.map(|it| it.strip_prefix('!').map_or((it, true), |it| (it, false)));
    let (opcode, mut rest) = first_word(rest.unwrap_or(text));
    let mut operands = Vec::new();
    while !rest.is_empty() {
        let (operand, after) = if let Some(vector) = rest.strip_prefix('{') {
            let (words, after) = cut(vector, "}")?;
            (Operand::Vector(words.split(',').map(str::trim).collect()), after)
        } else if let Some(address) = rest.strip_prefix('[') {
            let (sum, after) = cut(address, "]")?;
            let (base, offset) = sum.split_once('+').unwrap_or((sum, "0"));
            let offset = number(offset).ok_or(format!("unknown address: {text}"))?;
            (Operand::Address(base, offset as i64), after)
        } else {
            let (word, after) = rest.split_once(',').unwrap_or((rest, ""));
            match word.split_once('|') {
                Some((first, second)) => {
                    (Operand::Vector(vec![first.trim(), second.trim()]), after)
                }
                None => (Operand::Word(word.trim()), after),
            }
        };
        operands.push(operand);
        rest = after.trim_start_matches(|it: char| it == ',' || it.is_whitespace());
    }
    Ok(Statement { text, guard, opcode, operands })
}
