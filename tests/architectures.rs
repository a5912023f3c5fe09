//! Parsing of `FUSED_ADAM_CUDA_ARCH` and `TORCH_CUDA_ARCH_LIST` in the build script.

#[path = "../build/arch.rs"]
mod arch;

use arch::Targets;

const CUDA_13: [u32; 12] = [75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121];

#[test]
fn common_notations_are_accepted() {
    for (list, expected) in [
        ("8.0;9.0+PTX", "sm_80 sm_90 compute_90"),
        ("8.0 9.0a", "sm_80 sm_90a compute_90"),
        ("sm_90", "sm_90 compute_90"),
        ("80,90", "sm_80 sm_90 compute_90"),
        (" 9.0, 8.6+ptx;;9.0\n", "sm_86 sm_90 compute_86 compute_90"),
        ("10.0f 12.0 SM_103a", "sm_100f sm_103a sm_120 compute_120"),
        ("compute_75 sm80", "sm_75 sm_80 compute_75 compute_80"),
        ("Ampere;Hopper+PTX", "sm_80 sm_86 sm_90 compute_90"),
    ] {
        assert_eq!(Targets::parse(list, &CUDA_13).unwrap().to_string(), expected);
    }
}

#[test]
fn invalid_entry_is_named_in_error() {
    for entry in
        ["9", "9.", ".90", "9.00", "+90", "8.0.1", "gfx90a", "9.0b", "+PTX", "é", "7.0", "99"]
    {
        let error = Targets::parse(&format!("8.0;{entry}"), &CUDA_13).err().expect(entry);
        assert!(error.to_string().starts_with(&format!("`{entry}` is not")), "{error}");
    }
    assert!(Targets::parse(" ; ", &CUDA_13).is_err());
}

#[test]
fn torch_list_is_filtered_by_toolkit() {
    let parse = |list, toolkit: &[u32]| {
        let (targets, unsupported) = Targets::parse_leniently(list, toolkit).unwrap();
        format!("{targets} without {unsupported:?}")
    };
    assert_eq!(parse("7.0;8.0;9.0", &CUDA_13), r#"sm_80 sm_90 compute_90 without ["7.0"]"#);
    assert_eq!(parse("Maxwell 8.6", &CUDA_13), r#"sm_86 compute_86 without ["Maxwell"]"#);
    assert_eq!(parse("Ampere", &[75, 80]), r#"sm_80 compute_80 without ["Ampere"]"#);
    assert_eq!(parse("7.0+PTX", &[75, 80]), r#"sm_75 sm_80 compute_80 without ["7.0+PTX"]"#);
}

#[test]
fn default_list_is_filtered_by_toolkit() {
    assert_eq!(
        Targets::default_for(&[50, 70, 72, 80, 86]).unwrap().to_gencode_flags(),
        [
            "-gencode=arch=compute_70,code=sm_70",
            "-gencode=arch=compute_80,code=sm_80",
            "-gencode=arch=compute_80,code=compute_80",
        ]
    );
    let cuda_13_targets = Targets::default_for(&CUDA_13).unwrap().to_string();
    assert_eq!(cuda_13_targets, "sm_75 sm_80 sm_90 sm_100 sm_110 sm_120 compute_120");
}
