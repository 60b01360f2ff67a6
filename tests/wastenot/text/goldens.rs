//! The real vocabularies, against what the publishers' code produces.

use std::path::PathBuf;
use std::{env, fs};

use serde_json::{Value, from_value, json};
use wastenot::text::{ChatFormat, Conversation, Error, folder};

use super::{asking, conversation, parse};

fn data() -> PathBuf {
    PathBuf::from(env::var_os("WASTENOT_REFERENCE_DATA").expect("WASTENOT_REFERENCE_DATA is not set"))
}

fn rows(file: &str, count: usize) -> Vec<Value> {
    let text = fs::read_to_string(data().join(format!("text/{file}.jsonl"))).unwrap();
    let rows: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(rows.len(), count, "{file}");
    rows
}

fn kimi(model: &str, tokenizer_config: &str) -> ChatFormat {
    let read = folder(data());
    ChatFormat::load(&|name| match name {
        "tiktoken.model" => read("text/tiktoken.model"),
        "tokenizer_config.json" => read(&format!("text/{model}/{tokenizer_config}")),
        _ => read(&format!("release/{model}/{name}")),
    })
    .unwrap()
}

fn k3() -> ChatFormat {
    kimi("kimi-k3", "tokenizer_config.json")
}

fn kimi_linear() -> ChatFormat {
    kimi("kimi-linear", "tokenizer_config.reconstructed.json")
}

fn ids(value: &Value) -> Vec<u32> {
    from_value(value.clone()).unwrap()
}

fn check_encodings(format: &ChatFormat, rows: &[Value]) {
    let tokenizer = format.tokenizer();
    for row in rows {
        let text = row["text"].as_str().unwrap();
        assert!(tokenizer.encode(text) == ids(&row["ids"]), "{}", row["name"]);
        if let Some(markup) = row.get("k3_markup_ids") {
            assert_eq!(tokenizer.encode_markup(text), ids(markup), "{}", row["name"]);
        }
    }
}

fn check_prompts(format: &mut ChatFormat, rows: &[Value]) {
    for row in rows {
        if let Some(date) = row["date"].as_str() {
            format.set_date(date.parse().unwrap());
        }
        let sizes: Option<Vec<(u32, u32)>> = from_value(row["images"].clone()).unwrap();
        let sizes = sizes.unwrap_or_default();
        let prompt = format.render(&conversation(row["request"].clone()), &sizes);
        if row["error"] == true {
            assert!(matches!(prompt, Err(Error::Request(_))), "{}", row["name"]);
            continue;
        }
        let prompt = prompt.unwrap();
        assert_eq!(
            format.tokenizer().decode(&prompt.ids),
            row["prompt"].as_str().unwrap(),
            "{}",
            row["name"]
        );
        assert_eq!(prompt.ids, ids(&row["ids"]), "{}", row["name"]);
        assert_eq!(prompt.image_pads.len(), sizes.len(), "{}", row["name"]);
    }
}

fn check_replies(format: &ChatFormat, rows: &[Value]) {
    for row in rows {
        let reply =
            parse(format.reply_parser(&asking(json!({"thinking": row["thinking"]}))), &ids(&row["ids"]));
        let calls = reply.tool_calls.iter().map(|call| {
            let mut fields = json!(call.function);
            if let Some(id) = &call.id {
                fields["id"] = json!(id);
            }
            fields
        });
        assert_eq!(
            json!([reply.reasoning, reply.content, calls.collect::<Value>(), reply.finish_reason]),
            json!([row["reasoning"], row["content"], row["tool_calls"], row["finish_reason"]]),
            "{}",
            row["name"]
        );
    }
}

#[test]
#[ignore = "needs WASTENOT_REFERENCE_DATA"]
fn kimi_tokenizer() {
    let format = k3();
    assert_eq!(format.tokenizer().vocab_size(), 163_840);
    check_encodings(&format, &rows("goldens/tokenizer", 108));
    check_encodings(&format, &rows("goldens/tokenizer_long", 7));
}

#[test]
#[ignore = "needs WASTENOT_REFERENCE_DATA"]
fn k3_prompts_and_replies() {
    let mut format = k3();
    assert_eq!(format.stop_ids(), [163_585, 163_586]);
    check_prompts(&mut format, &rows("goldens/chat_k3", 52));
    check_replies(&format, &rows("goldens/reply_k3", 30));
    for row in rows("k3_prompt_token_cases", 44) {
        let request: Conversation = conversation(row["request"].clone());
        // Moonshot does not count the last opening tag.
        let counted = format.render(&request, &[]).unwrap().ids.len() - 3;
        assert_eq!(row["expected_prompt_tokens"], counted, "{}", row["id"]);
    }
}

#[test]
#[ignore = "needs WASTENOT_REFERENCE_DATA"]
fn kimi_linear_prompts_and_replies() {
    let mut format = kimi_linear();
    check_prompts(&mut format, &rows("goldens/chat_kimi_linear", 25));
    check_replies(&format, &rows("goldens/reply_kimi_linear", 9));
}

#[test]
#[ignore = "needs WASTENOT_REFERENCE_DATA and WASTENOT_GRANITE_CHECKPOINT"]
fn granite_tokenizer_and_prompts() {
    let checkpoint =
        env::var_os("WASTENOT_GRANITE_CHECKPOINT").expect("WASTENOT_GRANITE_CHECKPOINT is not set");
    let mut format = ChatFormat::load(&folder(checkpoint)).unwrap();
    assert_eq!((format.tokenizer().vocab_size(), format.stop_ids()), (49_155, &[0][..]));
    check_encodings(&format, &rows("goldens/tokenizer_granite", 108));
    check_prompts(&mut format, &rows("goldens/chat_granite", 13));
}
