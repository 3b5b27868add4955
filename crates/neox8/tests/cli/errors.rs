use crate::{Project, assert_names};

#[test]
fn bad_input_gets_one_error_that_names_its_source() {
    let project = Project::new();
    project.write("typo.yml", "weight_dekay: 0.1");
    project.write("range.yml", "layernorm_epsilon: -1");
    project.write("moe.yml", "moe_num_experts: 8");
    project.write("broken.yml", "{\"seed\": [1,");
    project.write("bad.jsonl", "{\"text\": \"fine\"}\n{\"text\": oops}\n");
    project.write("paths.yml", "vocab_file: gone.json");
    let cases: [(&str, &[&str]); 18] = [
        ("absent.yml", &["absent.yml"]),
        ("typo.yml", &["typo.yml", "weight_dekay", "weight_decay"]),
        ("range.yml", &["range.yml", "layernorm_epsilon"]),
        ("moe.yml", &["moe.yml", "moe_num_experts"]),
        ("broken.yml", &["broken.yml"]),
        ("paths.yml --set tokenizer_type=HFTokenizer", &["paths.yml", "vocab_file", "gone.json"]),
        ("--set num_attention_heads=5", &["num_attention_heads"]),
        ("--data nowhere", &["--data", "nowhere"]),
        ("--data bad.jsonl", &["--data", "bad.jsonl", "2"]),
        ("--set split='0,1,1'", &["split"]),
        ("--set hidden_size=1048576", &["hidden_size", "needs at least"]),
        ("--set save=tiny.yml/run --set load=null", &["--set save", "tiny.yml/run"]),
        (
            "--set max_position_embeddings=2000000000 --set pos_emb=sinusoidal",
            &["--set max_position_embeddings", "needs at least"],
        ),
        ("--set eval_iters=1000000000000", &["--set eval_iters"]),
        ("--set load=elsewhere", &["--set load", "elsewhere"]),
        ("--set gas=4", &["--set gas", "use `gradient_accumulation_steps`"]),
        ("--dashboard", &["--dashboard", "terminal"]),
        ("--device cuda:99", &["--device cuda:99"]),
    ];
    for (arguments, words) in cases {
        assert_names(&project.error(&format!("train tiny.yml {arguments} --out run"), 2), words);
        assert!(!project.path("run").exists(), "{arguments} left a run folder");
    }
}

#[test]
fn without_data_the_error_names_both_flags() {
    let project = Project::new();
    project.write("bnb_125M.yml", include_str!("../../configs/bnb_125M.yml"));
    assert_names(&project.error("train -f bnb_125M.yml", 2), &["--data", "--tokenizer"]);
}

#[test]
fn a_sample_past_the_end_is_refused() {
    assert_names(
        &Project::new().error("samples tiny.yml --index 99999999", 2),
        &["--index", "99999999"],
    );
}

#[test]
fn ftfy_is_refused_and_not_ignored() {
    let line = "preprocess --input corpus.jsonl --output-prefix c --tokenizer bytes --ftfy";
    assert_names(&Project::new().error(line, 2), &["--ftfy"]);
}

#[test]
fn bf16_on_cube_cpu_is_refused() {
    let line = "train tiny.yml --device cube-cpu --set fp16=null --set precision=bfloat16";
    let cause = if cfg!(feature = "cube-cpu") { "BF16" } else { "--features cube-cpu" };
    assert_names(&Project::new().error(line, 2), &["--device cube-cpu", cause]);
}

#[cfg(not(feature = "mpi"))]
#[test]
fn one_of_several_processes_does_not_train_alone_in_a_build_without_mpi() {
    let project = Project::new();
    let mut command = project.command("train tiny.yml");
    let printed = crate::finish(command.env("OMPI_COMM_WORLD_SIZE", "4"), 2);
    assert_names(&printed.stderr, &["one of 4 processes", "--features mpi"]);
}
