//! The control tokens that more than one module needs, by spelling: their ids differ between vocabularies.

pub const K3_OPEN: &str = "<|open|>";
pub const K3_CLOSE: &str = "<|close|>";
pub const K3_SEP: &str = "<|sep|>";
pub const K3_END: &str = "<|end_of_msg|>";

pub const IM_MIDDLE: &str = "<|im_middle|>";
pub const IM_END: &str = "<|im_end|>";
pub const CALLS_BEGIN: &str = "<|tool_calls_section_begin|>";
pub const CALLS_END: &str = "<|tool_calls_section_end|>";
pub const CALL_BEGIN: &str = "<|tool_call_begin|>";
pub const ARGUMENTS_BEGIN: &str = "<|tool_call_argument_begin|>";
pub const CALL_END: &str = "<|tool_call_end|>";

pub const GRANITE_CALLS: &str = "<|tool_call|>";
