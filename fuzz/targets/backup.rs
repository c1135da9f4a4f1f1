#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    proxyshift_cleanup::fuzzing::backup(bytes);
});
