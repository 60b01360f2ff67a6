//! `tokenize` and `detokenize`. In the tiny Kimi vocabularies each byte is its own id.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::User;

#[test]
fn text_and_ids_go_both_ways_in_a_container_and_a_checkpoint() {
    let user = User::with_model("k3");
    for model in ["model", "checkpoint"] {
        let run = |command, text| user.run_with(&format!("{command} {model}"), text);
        assert_eq!(run("tokenize", "Hi<|sep|>").succeeds(), "72 105 261\n");
        assert_eq!(run("tokenize --json", "Hi<|sep|>").json(), json!({ "n": 3, "ids": [72, 105, 261] }));
        assert_eq!(run("tokenize --json --plain", "Hi<|sep|>").json()["n"], 9);
        assert_eq!(run("tokenize --json", "").json(), json!({ "n": 0, "ids": [] }));
        for ids in ["72 105 261", "72,105,261", "[72, 105,\r\n261]\n"] {
            assert_eq!(run("detokenize", ids).succeeds(), "Hi<|sep|>\n");
        }
        run("detokenize", "72 x").fails(&["\"x\" is not a token id"]);
        run("detokenize", "512").fails(&["no token 512"]);
    }
}

#[test]
fn a_file_loses_its_byte_order_mark_and_nothing_else() {
    let user = User::with_checkpoint("k3");
    user.write("text", "\u{feff}a\r\n ");
    assert_eq!(user.run("tokenize checkpoint --file text").succeeds(), "97 13 10 32\n");
}

#[test]
fn a_request_is_rendered_as_run_renders_it() {
    let user = User::with_model("k3");
    let render = |content| {
        user.write("request", json!({ "messages": [{ "role": "user", "content": content }] }).to_string());
        user.run("tokenize checkpoint --request request")
    };
    let ids = render(json!("Hi<|sep|>")).succeeds();
    assert_eq!(
        ids.split(' ').count() as f64,
        user.run("run model Hi<|sep|> -n 1").figure_before(" tokens at")
    );
    assert!(ids.contains("72 105 60 124 115"), "{ids}");

    let image = |url: &str| json!([{ "type": "image_url", "image_url": { "url": url } }]);
    let url = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(user.read("checkpoint/image.png")));
    let text = user.run_with("detokenize model", &render(image(&url)).succeeds()).succeeds();
    assert!(text.contains("<|media_content|><|media_pad|><|media_end|>"), "{text}");
    render(image("checkpoint/image.png")).fails(&["data:"]);
    render(json!(7)).fails(&["request"]);
}
