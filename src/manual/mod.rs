//! The manual, with a module for each page. Start with [taking steps](steps).
//!
//! # Other pages
//!
//! The pages below are only in the `docs` directory of the repository and of this crate's package.
//!
//! | File | Topic |
//! |---|---|
//! | `offload.md` | keeping a GPU's optimizer state in host memory |
//! | `pytorch.md` | the Python package, with links to its other pages |
//! | `performance.md` | measured speeds |
//! | `architecture.md` | how the code is laid out, and what has been tested on which hardware |

// A link to a Markdown file would be broken in rustdoc, so the pages use reference-style links, which
// each page defines at its end. links.md defines the same labels as intra-doc links, and takes
// precedence because it is included first. `scripts/test lint` reports any label that it lacks.

/// Declares one module per page, whose documentation includes the page under `cfg($when)`.
///
/// Only rustdoc reads the pages, so editing one triggers no rebuild.
macro_rules! pages {
    ($when:meta => $($(#[$summary:meta])* $name:ident: $file:literal,)*) => {$(
        $(#[$summary])*
        #[cfg_attr($when, doc = "", doc = include_str!("links.md"))]
        #[cfg_attr($when, doc = include_str!(concat!("../../docs/", $file)))]
        pub mod $name {}
    )*};
}

pages! { doc =>
    /// Groups, clipping, loss scaling, moving averages, sharding, streams and graphs.
    steps: "steps.md",
    /// How to pass slices, buffers and another library's tensors to a step.
    memory: "memory.md",
    /// Pretrained weights, options by name, schedules, accumulation and freezing.
    fine_tuning: "fine-tuning.md",
    /// Master weights, and saving memory with bf16 or int8 moments.
    precision: "precision.md",
    /// How to save a run and resume it, and the file format.
    checkpoints: "checkpoints.md",
    /// The exact arithmetic, and the guarantees.
    rule: "rule.md",
    /// Cargo features, debug builds, and the CUDA and HIP toolkits.
    building: "building.md",
}

// These pages' examples need candle or tch, so the adapters run them as doctests.
pages! { all(doc, not(doctest)) =>
    /// The crate `fused-adam-candle`, which replaces candle's AdamW.
    candle: "candle.md",
    /// The crate `fused-adam-tch`, which replaces tch's AdamW.
    tch: "tch.md",
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/offload.md")]
struct OffloadPage;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
