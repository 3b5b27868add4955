//! CSV and TSV, as spreadsheets, pandas and people write them.

use neox_data::{Fields, Inputs, Split, Tokenizer};

use crate::support::{Scratch, assert_refused, fixture, load, texts, trained_on};

/// The documents, each with `|` for its end.
#[track_caller]
fn read(content: impl AsRef<[u8]>, fields: &str) -> String {
    texts(&load("a.csv", content, fields).unwrap()).concat().replace('\0', "|")
}

#[test]
fn a_spreadsheets_table_gives_what_its_json_does() {
    let json = r#"{"review": "The soup was cold; I waited an hour.", "mood": "negative"}
{"review": "They said \"welcome back\", and meant it.\nLovely café.", "mood": "positive"}
{"review": "Fine, I suppose.", "mood": "neutral"}"#;
    let expected = load("a.jsonl", json, "review,mood").unwrap();
    for name in ["reviews.csv", "reviews-semicolon.csv"] {
        let corpus = load(name, fixture(name), "review,mood").unwrap();
        assert_eq!(texts(&corpus), texts(&expected));
        assert_eq!(trained_on(&corpus), trained_on(&expected));
    }
}

#[test]
fn every_way_to_save_a_table_gives_the_same_documents() {
    let plain = "q,a\nx,1\n\"y,\n\"\"z\"\";\",2\n";
    let utf16 =
        format!("\u{feff}{}", plain.replace(",1", "\t1").replace(",2", "\t2").replace(",a", "\ta"));
    let utf16: Vec<u8> = utf16.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let expected = "x1|y,\n\"z\";2|";
    assert_eq!(read(utf16, "q,a"), expected);
    for name in ["a.csv.zst", "a.TSV.zst", "a.csv.txt"] {
        let corpus = load(name, zstd::encode_all(plain.as_bytes(), 1).unwrap(), "q,a").unwrap();
        assert_eq!(texts(&corpus).concat().replace('\0', "|"), expected);
    }
    for form in [
        "q,a\nx,1\n$,2",
        "q,a\rx,1\r$,2\r",
        "\u{feff}\"Q\";\"A\"\r\n\"x\";\"1\"\r\n;\r\n  \r\n$;2\r\n;;\r\n",
        "sep=|\nq|a\nx|1\n$|2\n",
        "\"sep=;\"\nq;a\nx;1\n$;2\n",
        "q, a\nx, 1\n $ , 2\n",
        "q    , a \nx    , 1 \n$, \"2\" \n",
        "q,a\n x ,1\n$,2\n",
        "\"Sales\" for 2024, 5\" wide\nExported,today\n,\nq,a\nx,1\n$,2\n",
        ",a,,q,\n0,1,,x,\n1,2,note,$,\n",
        "q,a\nx,1,\n$,2,\n",
        "q,a,note\nx,1\nno answer\n$,2,fine\n",
        "q,a\nx,1\n\u{feff}\"Q\",A\n$,2\n",
        "q,Q,a,n,n\nx,no,1,,\n$,no,2,,\n",
        "```csv\nq,a\nx,1\n$,2\n```\n",
    ] {
        let content = form.replace('$', "\"y,\n\"\"z\"\";\"");
        assert_eq!(read(content, "q,a"), expected, "{form:?}");
    }
}

#[test]
fn the_usual_headers_need_no_flag() {
    assert_eq!(read("Prompt;Completion\nQ;A\n", ""), "QA|");
    assert_eq!(read("INSTRUCTION,Input,output\nI,N,O\n", ""), "I\nNO|");
    let turns = r#"[{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]"#;
    let json = load("a.jsonl", format!(r#"{{"messages": {turns}}}"#), "").unwrap();
    let table = load("a.csv", format!("id,Messages\n1,\"{}\"", turns.replace('"', "\"\"")), "");
    assert_eq!(trained_on(&table.unwrap()), trained_on(&json));
    assert_eq!(read("Text\n\nid,text\n1,a\n", ""), "a|");
    assert_eq!(
        read("text\na, b; c\n\"d, \"\"e\"\"\"\n\"\"\n5\" wide", ""),
        "a, b; c|d, \"e\"|5\" wide|"
    );
    assert_eq!(read("INSTRUCTION,Input,output\nI,N,O\nI,,O\n", "instruction,output"), "I\nNO|IO|");
}

#[test]
fn spaces_that_are_meant_are_kept() {
    assert_eq!(read("q,a\nQ:,\" tea \"\nQ:,tea \n", "q,a"), "Q: tea |Q:tea |");
    // As pandas writes them.
    assert_eq!(read("q,a\nQ: , tea\nR: ,\" tea, hot\"\n", "q,a"), "Q:  tea|R:  tea, hot|");
    assert_eq!(read("q,a\nQ:, tea\nR:, \"tea, hot\"\n", "q,a"), "Q:tea|R:tea, hot|");
}

#[test]
fn a_text_may_look_like_rows_in_a_file_whose_quotes_are_a_writers() {
    assert_eq!(read("q\ta\n\"x\t1\ny\"\t2\n\"5\"\"\"\t3\n", "q,a"), "x\t1\ny2|5\"3|");
}

#[test]
fn a_long_cell_is_whole_across_reads() {
    let text = "é\"\n,".repeat(60_000);
    let content = format!("text,n\n\"{}\",1\nend,2", text.replace('"', "\"\""));
    assert_eq!(read(&content, ""), format!("{text}|end|"));
    assert_refused(load("a.csv", content + ",3", ""), &["line 60003:"]);
}

#[test]
fn what_is_ambiguous_is_refused_with_its_line() {
    let late = format!("q,a\n{}x,y,z\n", "\"x\ny\",1\n".repeat(200));
    for (content, words) in [
        ("title\nQ,a,Q\n", ["line 2:", "columns 1 and 3 are both named \"q\""]),
        ("x,1\ny,2\n", ["line 1:", "add one that names the columns"]),
        ("Title\nask;say\nx, y;1\n", ["line 2:", "[\"ask\", \"say\"]"]),
        ("Sales, 2024\nA\n1\n", ["line 2:", "no field \"q\", only [\"a\"]"]),
        ("q,a\n\"[{'role': 'user', 'content': 'x'}]\",1", ["line 2:", "json.dumps"]),
        ("q,a\nx,1\nWell, y,2\n", ["line 3: this row has 3 cells", "quotes around"]),
        ("q,a,note\nx,1,\nWell, y,2,\n", ["line 3:", "4 cells"]),
        (&late, ["line 402:", "3 cells"]),
        ("q,a\nx,1\n\"y,2\nz,3\n", ["line 3:", "never closed"]),
        ("q,a\n\"x,1\ny,2\n\"z, z\",3\n", ["line 2:", "inside a text on line 4"]),
        ("q\ta\n\"So,\" I said\t1\n", ["line 2:", "quoting=3"]),
        ("q\ta\n\"x\t1\ny 5\"\t2\n", ["line 2:", "several rows"]),
        ("q,a\nx,1\na,q\n2,y\n", ["line 3:", "another table"]),
        ("q,a\nx,1\nq;a\ny;2\n", ["line 3:", "another table"]),
        ("PK\x03\x04", ["workbooks", "CSV UTF-8"]),
        ("q\0,\0a\0\n\0", ["line 1:", "UTF-16"]),
        ("\n \n", ["a.csv", "no header"]),
        ("", ["a.csv", "no header"]),
        ("q,a\n", ["a.csv", "no text"]),
    ] {
        assert_refused(load("a.csv", content, "q,a"), &words);
    }
    let windows_1252 = b"q,a\nx,1\ncaf\xe9,2\n";
    assert_refused(load("a.csv", windows_1252, "q,a"), &["line 3:", "0xe9", "\"CSV UTF-8\""]);
    assert_refused(load("a.xlsx", "", ""), &["CSV UTF-8"]);
    assert_refused(
        load("a.csv", fixture("reviews.csv"), ""),
        &["[\"review\", \"mood\"]", "--fields"],
    );
    assert_refused(load("a.csv", "body,kind\na,text\n", ""), &["line 2:", "may be line 1"]);
}

#[test]
fn a_folder_gives_its_tables_only_where_it_has_no_other_data() {
    let scratch = Scratch::new();
    scratch.write("set/train.csv", "text\na\n");
    scratch.write("set/test.tsv", "n\ttext\n1\tb\n");
    scratch.write("set/README.md", "About");
    scratch.write("set/dataset_info.json", "{\n}");
    let load = |split| {
        let inputs = Inputs::list(&[scratch.path("set")], &Fields::default()).unwrap();
        texts(&inputs.load(split, &Tokenizer::bytes(), Some(&scratch.path("cache"))).unwrap())
    };
    assert_eq!([load(Split::Train), load(Split::Test)], [["a\0"], ["b\0"]]);
    scratch.write("set/book.txt", "c");
    assert_eq!(load(Split::Train), ["About\0", "c\0"]);
    scratch.write("set/more.jsonl", r#"{"text": "d"}"#);
    assert_eq!(load(Split::Train), ["c\0", "d\0"]);
}
