//! Models with experts.

use super::*;

/// Two layers of four experts, with gate and up in one tensor, and a plain layer.
fn model(config: Value) -> tempfile::TempDir {
    let tensors = safetensors(&[
        ("m.0.experts.gate_up_proj", &[4, 96, 128]),
        ("m.0.experts.down_proj", &[4, 128, 48]),
        ("m.1.experts.gate_up_proj", &[4, 96, 128]),
        ("m.1.experts.down_proj", &[4, 128, 48]),
        ("m.1.out.weight", &[16, 128]),
    ]);
    folder_with(&[("model.safetensors", tensors), ("config.json", config.to_string().into())])
}

fn problems(result: &Value) -> Value {
    rows(result).map(|row| json!([row["layer"], row["n"], row["k"], row["options"]])).collect()
}

#[test]
fn a_layer_of_experts_is_two_routed_problems() {
    let folder = model(json!({ "num_experts_per_tok": 2, "hidden_size": 128 }));
    let result = json_of(&run("bench . --m 3 --format int8-g16 --device cpu --json", folder.path(), &[]));
    let expected = json!([
        ["m.1.out", 16, 128, "none"],
        ["m.0.experts.gate_up_proj", 96, 128, "gated+top2-of-4"],
        ["m.0.experts.down_proj", 128, 48, "top2-of-4-pairs-sum"],
    ]);
    assert_eq!(problems(&result), expected);
    assert!(rows(&result).all(|row| row["verified"] == true));
    assert_eq!((result["totals"].as_array().unwrap().len(), &result["totals"][0]["layers"]), (1, &json!(5)));
}

#[test]
fn experts_keep_their_routing_beside_other_options() {
    let folder = model(json!({ "num_experts_per_tok": 3, "hidden_size": 128, "model_type": "gpt_oss" }));
    let result = json_of(&run("explain . --m 1 --options invariant --target sm_90a --json", folder.path(), &[]));
    let options: Value = rows(&result).map(|row| row["options"].clone()).collect();
    assert_eq!(options, json!(["invariant", "gated+interleaved+invariant+top3-of-4", "invariant+top3-of-4-pairs-sum"]));
}

#[test]
fn a_model_that_does_not_state_its_top_k_gets_a_warning() {
    let output = run("explain . --m 1 --device cpu --json", model(json!({ "hidden_size": 128 })).path(), &[]);
    assert_eq!(json_of(&output)["rows"][1]["options"], "gated+top1-of-4");
    assert!(String::from_utf8_lossy(&output.stderr).contains("how many experts a token uses"));
}

#[test]
fn recorded_experts_are_planned_as_they_ran() {
    let folder = model(json!({ "num_experts_per_tok": 2, "hidden_size": 128 }));
    let arguments = ". --m 2 --format int8-g16 --device cpu --json";
    json_of(&run(&format!("bench {arguments}"), folder.path(), &[("SKINNYGEMM_RECORD", "recorded.csv")]));
    let [asked, recorded] = [". --m 2 --format int8-g16", "recorded.csv"].map(|source| {
        let result = json_of(&run(&format!("explain {source} --target sm_90a --json"), folder.path(), &[]));
        let mut rows: Vec<_> = rows(&result).cloned().collect();
        rows.iter_mut().for_each(|row| row["layer"] = Value::Null);
        rows
    });
    assert_eq!(asked, recorded);
}
