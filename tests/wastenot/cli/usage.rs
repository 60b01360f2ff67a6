//! Help, completions, names, and WASTE's spellings.

use std::fs;

use super::User;

#[test]
fn every_command_has_an_example_and_completions() {
    let user = User::new();
    let help = user.run("--help").succeeds();
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands: Vec<_> = listed
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !matches!(*name, "" | "help"))
        .collect();
    assert!(commands.len() >= 17, "{commands:?}");
    let scripts =
        ["bash", "zsh", "fish", "powershell"].map(|shell| user.run_with("completions", shell).succeeds());
    for command in commands {
        let help = user.run_with(command, "--help").succeeds();
        let (_, example) = help.split_once("Example").expect(command);
        assert!(example.contains(&format!("wastenot {command}")), "{help}");
        assert!(scripts.iter().all(|script| script.contains(command) && script.contains("expert-bits")));
    }
    assert!(user.run("version").succeeds().contains(env!("CARGO_PKG_VERSION")));
}

#[test]
fn what_is_not_a_container_is_told_its_next_step() {
    let user = User::with_checkpoint("granite");
    fs::create_dir(user.path("empty")).unwrap();
    fs::create_dir(user.path("k3")).unwrap();
    for (model, words) in [
        ("checkpoint", "wastenot convert checkpoint"),
        ("k3", "wastenot pull k3"),
        ("owner/model", "wastenot pull owner/model"),
        ("typo", "no folder or model \"typo\""),
        ("../nowhere", "no folder or model \"../nowhere\""),
        ("checkpoint/config.json", "is a file"),
        ("empty", "not a wastenot container"),
    ] {
        user.run(&format!("run {model} Hi")).fails(&[words]);
    }
    user.run_with("run", "What is this?").fails(&["no folder or model \"What is this?\"", "first argument"]);
    user.run("layout checkpoint").fails(&["wastenot convert checkpoint"]);
    user.run("convert demo out").fails(&["\"demo\" is not a folder", "wastenot pull"]);
    user.run("convert checkpoint/model.safetensors out").fails(&["is not a folder", "config.json"]);
    user.run("synth granite out").fails(&["\"granite\"", "kimi-linear"]);
    user.run("plan demo").fails(&["wastenot pull demo"]);
    user.run("info demo").fails(&["wastenot pull demo"]);
    assert!(!user.path("home").exists());
}

#[test]
fn the_kimi_models_are_described_before_any_download() {
    let user = User::new();
    for (name, layers, most_bytes) in [("k3", 93, 3 << 30), ("kimi-linear", 27, (6 << 30) / 10)] {
        assert_eq!(user.run(&format!("info {name} --json")).json()["layers"], layers);
        let plan = user.run(&format!("plan {name} --json --threads 2")).json();
        assert!(plan["floor_bytes"].as_u64().unwrap() <= most_bytes, "{plan}");
    }
    assert_eq!(user.run("info moonshotai/Kimi-K3 --json").json()["experts"], 896);
}

#[test]
fn wastes_flags_and_keys_work() {
    let user = User::with_model("kimi-linear");
    let flags = "--budget 1G --ctx 256 --threads 0 --verify --exclusive-open";
    let reply = user.run(&format!(
        "run model Hi -n 4 --temp 0 --top-p 1 --top-k 0 --seed 1 --stop x --system Be -q {flags}"
    ));
    assert_eq!(reply.stderr, "");
    reply.succeeds();
    for (command, keys) in [
        ("tokenize model Hi --budget 1G".into(), "n ids"),
        (format!("eval model Hi --top-k 3 {flags}"), "prompt_tokens vocab top"),
        (
            format!("plan model {flags}"),
            "ctx trunk_bytes state_bytes scratch_bytes min_expert_cache floor_bytes recommended_bytes \
             working_set_bytes physical_ram_bytes usable_ram_bytes",
        ),
        (
            format!("info model {flags}"),
            "engine arch layers experts top_k hidden params_total params_active quantization expert_cache_bytes",
        ),
        (
            format!("bench model -n 2 {flags}"),
            "tokens tok_per_s experts_hit experts_missed bytes_read direct_io",
        ),
    ] {
        let json = user.run_with(&command, "--json").json();
        assert!(keys.split_whitespace().all(|key| !json[key].is_null()), "{command}: {json}");
    }
}

#[test]
fn rm_does_not_choose_between_a_folder_and_a_name() {
    let user = User::with_model("granite");
    for copy in ["demo", "home/demo"] {
        user.copy(&user.path("model"), copy);
    }
    user.run("rm demo").fails(&["both", "./demo"]);
    user.run("rm ./demo").succeeds();
    assert!(!user.path("demo").exists() && user.path("home/demo").exists());
    user.run("rm demo").succeeds();
    assert!(!user.path("home/demo").exists());
}

#[test]
fn one_set_of_wastes_flags_suits_all_its_commands() {
    let user = User::with_model("granite");
    let flags = "--budget 1G --ctx 256 -n 2 --temp 0 --top-p 1 --top-k 3 --seed 1 --threads 1 --stop x \
                 --system Be --learn --json --verify --exclusive-open";
    for command in ["run", "chat", "eval", "tokenize", "detokenize", "bench", "plan", "info"] {
        let text = if matches!(command, "chat" | "bench" | "plan" | "info") { "" } else { "7" };
        user.run(&format!("{command} model {text} {flags}")).says(&[&format!("{command} ignores -")]);
    }
    assert_eq!(user.run("plan model --temp 0 --ctx 9 --verify -n 1").stderr, "plan ignores --temp, -n\n");
    assert_eq!(user.run("plan model --temp 0 -q").stderr, "");
    user.run("chat model --raw").fails(&["--raw"]);
    user.run("rm model --temp 0").fails(&["--temp"]);
}
