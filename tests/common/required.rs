//! `FUSED_ADAM_REQUIRE`: the backends whose tests must run instead of being ignored.

const BACKENDS: [&str; 6] = ["avx512", "avx2", "neon", "scalar", "cuda", "hip"];

/// Whether `FUSED_ADAM_REQUIRE` lists `backend`. Panics if it lists an unknown backend.
pub fn is_required(backend: &str) -> bool {
    let required = std::env::var("FUSED_ADAM_REQUIRE").unwrap_or_default().to_lowercase();
    let names = required.split([',', ' ']).filter(|name| !name.is_empty());
    names.fold(false, |is_listed, name| {
        assert!(BACKENDS.contains(&name), "FUSED_ADAM_REQUIRE: `{name}` is not in {BACKENDS:?}");
        is_listed || name == backend
    })
}
