//! Writes tensors as sharded safetensors.

use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, json};

const SHARDS: usize = 3;

/// A tensor as a checkpoint holds it.
pub struct Stored {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// Deals the tensors to the shards in turn, so that a reader cannot count on neighbours sharing a file.
pub fn write(folder: &Path, tensors: &[Stored]) {
    let mut weight_map = Map::new();
    for shard in 0..SHARDS {
        let file = format!("model-{:05}-of-{SHARDS:05}.safetensors", shard + 1);
        let mut views = Vec::new();
        for Stored { name, dtype, shape, bytes } in tensors.iter().skip(shard).step_by(SHARDS) {
            views.push((
                name,
                TensorView::new(*dtype, shape.clone(), bytes).expect("the bytes fill the shape"),
            ));
            weight_map.insert(name.clone(), json!(file));
        }
        safetensors::serialize_to_file(views, None, &folder.join(&file))
            .unwrap_or_else(|error| panic!("{file}: {error}"));
    }
    let total_size: usize = tensors.iter().map(|tensor| tensor.bytes.len()).sum();
    let index = json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
    super::write_json(&folder.join("model.safetensors.index.json"), &index);
}
