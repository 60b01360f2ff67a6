//! An independent reference and the tests that judge the engine by it.
