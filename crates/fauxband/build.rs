//! Builds the preload library, for the binary to carry: `cargo install` installs only binaries.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    let crates = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("..");
    let (out, target) = (PathBuf::from(env::var("OUT_DIR")?), env::var("TARGET")?);
    // Beside the profiles' directories, so that all of them share one build.
    let nested =
        out.ancestors().nth(4).filter(|_| out.ends_with("out")).unwrap_or(&out).join("nested");

    let built = Command::new(env::var("CARGO")?)
        .args(["build", "--quiet", "--profile", "preload", "--target", &target])
        .arg("--manifest-path")
        .arg(crates.join("fauxband-preload/Cargo.toml"))
        .arg("--target-dir")
        .arg(&nested)
        .env("CARGO_BUILD_BUILD_DIR", &nested)
        // These are for the outer build: Clippy's driver, and flags that it reads again by itself.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .status()?;
    if !built.success() {
        return Err("the preload library did not build".into());
    }
    let library = nested.join(target).join("preload/libfauxband_preload.so");
    std::fs::copy(&library, out.join("preload.so"))?;

    // Cargo has listed the library's sources, in the manner of a makefile.
    let rule = std::fs::read_to_string(library.with_extension("d"))?.replace("\\ ", "\0");
    for source in rule.split_whitespace().skip(1) {
        println!("cargo::rerun-if-changed={}", source.replace('\0', " "));
    }
    for manifest in ["../Cargo.toml", "../Cargo.lock", "fauxband-preload/Cargo.toml"] {
        println!("cargo::rerun-if-changed={}", crates.join(manifest).display());
    }
    Ok(())
}
