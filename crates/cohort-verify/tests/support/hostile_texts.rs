//! Texts built to cost time or stack, shared by the tests and the benchmark. None of them means 7.

pub fn hostile_texts() -> Vec<(&'static str, String)> {
    const MEGABYTE: usize = 1 << 20;
    let fill = |piece: &str, bytes: usize| piece.repeat(bytes / piece.len());
    let nest = |open: &str, close: &str, depth| format!("{}2{}", open.repeat(depth), close.repeat(depth));
    vec![
        ("power tower", "9^{9^{9^{9^{9}}}}".into()),
        ("tall power tower", fill("9^", 900) + "9"),
        ("factorials", "((999999999!)!)!".into()),
        ("10,000 braces", nest("{", "}", 10_000)),
        ("400 braces", nest("{", "}", 400)),
        ("nested sets", nest("\\{1\\pm", "\\}", 47)),
        ("nested equations", nest("(1=", ")", 47)),
        ("nested left sides", nest("(", "=1)", 47)),
        ("nested exclusions", nest("(x\\ne", ")", 47)),
        ("10,000 boxes", nest("\\boxed{", "}", 10_000)),
        ("roots", fill("\\sqrt", 900) + "2"),
        ("large fractions", fill("7^{999}/3^{999}+", 990) + "1"),
        ("large polynomial", fill("(x+y)^{300}+", 990) + "1"),
        ("large roots", fill("\\sqrt[63]{999!}+", 990) + "1"),
        ("small powers of ten", fill("1.1e-255,", 990)),
        ("long list", fill("x,", 990)),
        ("megabyte of digits", fill("9", MEGABYTE)),
        ("megabyte of zeros", fill("0", MEGABYTE) + "17"),
        ("megabyte of open boxes", fill("\\boxed{", MEGABYTE)),
        ("megabyte of cues", fill("answer is ", MEGABYTE)),
        ("megabyte of options", fill("(A) (B) ", MEGABYTE)),
        ("megabyte of sentences", fill("1 or. ", MEGABYTE)),
        ("megabyte of alternatives", fill("1 or ", MEGABYTE)),
        ("megabyte of brackets", fill("<<(", MEGABYTE)),
        ("megabyte of tags", fill("<a>[b]<result> </result>", MEGABYTE)),
        ("megabyte of open calls", fill("<tool_call>{\"a\":", MEGABYTE)),
        ("megabyte of remarks", fill("That is all. ", MEGABYTE)),
    ]
}
