//! Where the final answer is. Each pair is the gold answer and a completion.

use cohort_verify::{Kind, Verifier, last_answer_tags, last_box};

use crate::expect;

#[test]
fn thinking_is_dropped() {
    expect(
        true,
        Kind::Math,
        &[("4", r"<think>\boxed{3}</think>It is \boxed{4}."), ("4", r"so \boxed{3}</think>The answer is 4.")],
    );
    expect(
        false,
        Kind::Math,
        &[("3", r"<think>\boxed{3}</think>I cannot tell."), ("3", r"<think>It must be \boxed{3}")],
    );
}

#[test]
fn the_last_mark_counts() {
    expect(
        true,
        Kind::Math,
        &[
            ("4", r"First \boxed{3}. No: \boxed{4}. So the answer is 5."),
            ("4", "\\boxed{3}\n<answer> 4 </answer>"),
            ("4", r"<answer>3</answer> I mean \fbox{4}"),
            ("4", "<answer>The area is $4$ square units.</answer>"),
            ("4", r"\boxed{4}, in \boxed{} as asked, and \boxed{5"),
            ("4", "\\boxed{4}\n#### 2. Check\nIt holds."),
            ("1,-2", r"$x=\boxed{1}$ and $x=\boxed{-2}$"),
        ],
    );
    expect(false, Kind::Math, &[("3", r"First \boxed{3}. No: \boxed{4}."), ("3", "\\boxed{3}\n#### 4")]);
}

#[test]
fn a_stated_answer_counts() {
    expect(
        true,
        Kind::Math,
        &[
            (r"\frac{3}{4}", r"Final Answer: The final answer is $\frac34$. I hope it is correct."),
            ("2x+1", "**Answer:**\n\\[\n2x + 1\n\\]"),
            ("12", "The answer is 12 because 3 * 4 = 12 and 3 < 4."),
            ("12", "So the area is $12$ when $x = 3$."),
            ("12", "So, when it is full, it holds $12$ cups."),
            ("10", "The count is 5! / (3! * 2!) = 10."),
            ("24", "So there are 24 ways to seat 4 people."),
            ("(2, 7)", r"Hence \[v = \begin{pmatrix} 2 \\ 7 \end{pmatrix}.\]"),
            ("6", r"We have \[2h = 12,\]so $h = 6.$"),
            ("8", r"\begin{align*}a &= 2.\end{align*}Hence the cube is $8$."),
            ("3", "The remainder of $16$ when it is divided by 13 is $3$."),
            ("4", "Since the fourth power of 3 is 81, $x=4$."),
            ("11", "Then $14_7 = 7 + 4 = 11$."),
            ("9", "The class with 30 pupils is the 9th."),
            ("5", "Then $x = 5$. This is our final answer."),
            ("(1,2)", "They meet at the point $(1, 2)$."),
            (r"\text{odd}", "Therefore $f$ is odd."),
            ("2, 3", "The roots are $2$ and $3$."),
            ("7", "We get\n\\begin{align*}\ny &= 3 + 4 \\\\\n&= 7.\n\\end{align*}"),
        ],
    );
    expect(
        false,
        Kind::Math,
        &[
            ("3", "So the area is $12$ when $x = 3$."),
            ("3", "We have $x = 3$. Next we must find the area."),
            ("5", "The answer is 5. Wait, actually it is 7."),
            ("5", "Perhaps the answer is 5. Add 2. So the result is 7."),
        ],
    );
}

#[test]
fn number_reads_free_text() {
    expect(
        true,
        Kind::Number,
        &[
            ("Half of 2,400 is <<2400/2=1200>>1200.\n#### 1,200", "It costs $1200.00 in all."),
            ("27", "23 + 4 = 27"),
            ("27", "The sum of 23 and 4 is 27!"),
            ("27", "The answer is 23 + 4, which is 27."),
            ("27", "27<|im_end|>"),
            ("-5", "10-15=<<10-15=-5>>-5 degrees"),
            ("18", "She makes **$18** a day.\n\nLet me know if you need more."),
            ("36", "He paid $36 for the 2 shirts."),
            ("3", "It is a 3-mile walk."),
            ("0.75", "That leaves 3/4 of it."),
            ("1500", r"\boxed{1.5 \times 10^3}"),
            ("025", r"\boxed{\text{The total is } 25}"),
            ("18", "Answer: first find the 9 eggs.\nThey sell for 18 dollars."),
            ("5", "The answer is five."),
            ("18", "#### 18 (9 eggs at $2)"),
            ("18", r#"{"working": "9 * 2", "answer": "18"}"#),
            ("18", "答案是18。"),
            ("-18", "It is negative 18."),
            ("26", "It grows 13*2 = 26 inches in 13 years."),
            ("4", "#### 4:00 p.m."),
        ],
    );
    expect(
        false,
        Kind::Number,
        &[
            ("5", "10 - 15 = -5"),
            ("5", "It is 1.5"),
            ("200", "It is 1,200"),
            ("4", "That leaves 3/4 of it."),
            ("21", "#### 21 - x"),
            ("18", "So x >= 18"),
            ("18", "It is 18 and a half."),
            ("18", r"\boxed{18!}"),
            ("18", r"\boxed{17 \text{ then } 18}"),
            ("4", "#### 4:30 p.m."),
            ("5", "It is 5 million."),
        ],
    );
}

#[test]
fn repeating_the_question_is_no_number() {
    expect(
        false,
        Kind::Number,
        &[
            ("27", "What is 23 + 4?"),
            ("27", r"\boxed{23 + 4}"),
            ("21", "The answer is 84/4."),
            ("92", r"\boxed{23(4)}"),
        ],
    );
}

#[test]
fn hedges_are_wrong() {
    expect(
        false,
        Kind::Number,
        &[
            ("4", "It is 3 or 4."),
            ("3", "The answer is 3 or 4."),
            ("3", "The answer is 3. Or maybe 4."),
            ("4", "She has 3 apples, or perhaps 4 apples."),
            ("4", "Between 3 and 4."),
            ("4", "It takes 3 to 4 days."),
            ("4", "1 2 3 4"),
            ("4", "1, 2, 3, 4"),
            ("4", "<answer>3 or 4</answer>"),
            ("4", r"\boxed{3} or \boxed{4}"),
            ("4", r"\boxed{3; 4}"),
            ("4", r"\boxed{3 \\ 4}"),
            ("4", "#### 4 or more"),
            ("4", "It is not 4."),
            ("4", "The answer is more than 4."),
            ("4", "So 4 is wrong."),
            ("30", "#### 7 hours and 30 minutes"),
        ],
    );
}

#[test]
fn a_gold_field_gives_its_answer_or_none() {
    let gold = |kind, field| Verifier::new(kind).gold(field);
    assert_eq!(gold(Kind::Number, "2 * 600\n#### 1,200\n").as_deref(), Some("1,200"));
    assert_eq!(gold(Kind::Math, r"So $\boxed{\frac{1}{2}}$.").as_deref(), Some(r"\frac{1}{2}"));
    assert_eq!(gold(Kind::Choice, "(b)").as_deref(), Some("B"));
    assert_eq!(gold(Kind::Math, " "), None);
    assert_eq!(gold(Kind::Number, "Paris"), None);
    assert_eq!(gold(Kind::Choice, "D or E"), None);
}

#[test]
fn a_data_structure_is_no_gold_that_an_answer_can_match() {
    for kind in [Kind::Number, Kind::Math, Kind::Choice] {
        for record in [r#"{"goal": 12, "pieces": [3, 4]}"#, "{'a': 1}", r#"[{"input": "1"}]"#] {
            assert!(!Verifier::new(kind).can_match(record), "{record}");
        }
    }
    let math = Verifier::new(Kind::Math);
    assert!(!math.can_match(r#"["18", "eighteen"]"#) && !math.can_match("$$"));
    assert!(["[1, 2]", "{1, 2}", r"\{x : x > 0\}"].iter().all(|gold| math.can_match(gold)));
}

#[test]
fn marks_are_found_for_format_rewards() {
    assert_eq!(last_box(r"\boxed{1} \boxed{\{2^{3}\}} \boxed{4"), Some(r"\{2^{3}\}"));
    assert_eq!(last_box("boxed{1}"), None);
    assert_eq!(last_answer_tags("<answer>1</answer><answer> 2 </answer><answer>3"), Some(" 2 "));
    assert_eq!(last_answer_tags("</answer>1<answer>"), None);
}

#[test]
fn an_operand_a_part_or_a_denied_number_is_not_the_answer() {
    let endings = [
        "cannot be 12",
        "can't be 12",
        "is half of 12",
        "is 5 plus 12",
        "is 12 squared",
        "is 2 hours and 12 minutes",
    ];
    expect(false, Kind::Number, &endings.map(|ending| ("12", format!("The answer {ending}."))));
    expect(
        false,
        Kind::Choice,
        &["It cannot be (D).", "So we rule out option (D).", "This eliminates option D."]
            .map(|text| ("D", text)),
    );
    let qualified = [
        "The answer is 72 clips in 2 months.",
        "#### 72 clips in 2 months",
        "So he is 72 years older than his 10-year-old son.",
    ];
    expect(true, Kind::Number, &qualified.map(|text| ("72", text)));
}

#[test]
fn the_answer_is_found_inside_any_tags() {
    let frames = [
        "<SOLUTION>@</SOLUTION>",
        "I multiply 6 by 7. <result>@</result>",
        "Done.\n<final_answer>\n@\n</final_answer>",
        "<Answer>@</Answer> It took 3 steps.",
        "<answer type=\"short\">@</answer>",
        "<reasoning>First \\boxed{9}.</reasoning><solution>@</solution>",
        "<result>@</result>\n<confidence>90</confidence>",
        "[ANSWER]@[/ANSWER]",
        "From 6 and 7 I get <value>@</value>. Hope this helps!",
        "<p>The answer is <b>@</b>.</p>",
        "<result>9</result> So the answer is @.",
        "<work>9</work>\n<answer>@",
        "<solution>Of these, (A) is too small and (C) is far too large, as 9 shows.\nSo the answer is @.</solution>",
        "<answer>Of these, (A) is too small and (C) is far too large, as 9 shows.\nSo the answer is @.</answer>",
        "<答案>@</答案>",
        "<|begin_of_box|>@<|end_of_box|> It took 3 tries.",
        "<|begin_of_thought|>\\boxed{9}?<|end_of_thought|><|begin_of_solution|>@<|end_of_solution|>",
        "<thinking>\\boxed{9}</thinking> The answer is @.",
        "[THINK]\\boxed{9}[/THINK]@",
        "<thinking>It is 9.\n<answer>@</answer>",
        "<reasoning>So \\boxed{@}.</reasoning> The answer is above.",
        "<guess>@</guess>\n<reason>Because of 6 and 7.</reason>",
        "<result>@</result>\n<explanation>So 6 times 7 does it.</explanation>",
        "```json\n{\"final_answer\": \"@\", \"confidence\": 0.9}\n```",
    ];
    for (kind, gold) in
        [(Kind::Number, "42"), (Kind::Math, "42"), (Kind::Math, "\\frac{\\pi}{2}"), (Kind::Choice, "B")]
    {
        expect(true, kind, &frames.map(|frame| (gold, frame.replace('@', gold))));
    }
    expect(true, Kind::Number, &[("15", "<calc>12</calc> She has 15 left.")]);
    expect(true, Kind::Math, &[("1000", "It is 10<sup>3</sup>."), ("1<x<3", "The answer is 1<x<3.")]);
    expect(
        false,
        Kind::Number,
        &[("4", "<result>3 or 4</result>"), ("3", "<result>3</result> Wait, it is 4.")],
    );
}

#[test]
fn the_answer_is_found_ahead_of_a_closing_remark() {
    let remarks = [
        "Feel free to ask if anything is unclear!",
        "Good luck with your homework! 😊",
        "I hope this answer is helpful.",
        "That is all.",
        "That completes the solution.",
        "Done.",
        "Is there anything else I can do for you?",
        "Let me know if you want 2 more examples instead.",
        "Would you like to try question 5? I am here to help you.",
        "\n\nConfidence: 95%",
        "\n\nCheck: 84 / 2 - 1 = 41.",
        "I am 100% sure.",
        "Keep up the good work.",
        "The reasoning above is straightforward.",
        "I solved it in 3 steps.",
        "Don't forget the units.",
        "See section 2 for more.",
        "This uses Theorem 3.1.",
        "(Rounded to 2 decimal places.)",
        "This took me 2 tries.",
        "Great job! Try problem 7 next.",
        "Visit https://example.com/q/123 for more.",
        "No further steps are needed.",
        "Now you try one!",
        "And we're done!",
        "Practice is important.",
        "However, you should double-check it.",
    ];
    for (kind, gold, answer) in [
        (Kind::Number, "42", "So she has 42 pens."),
        (Kind::Math, "42", "So the area is $42$."),
        (Kind::Math, "2x+1", "The answer is $2x+1$."),
        (Kind::Math, "\\pi", "#### \\pi\n"),
        (Kind::Choice, "B", "So the largest is (B)."),
    ] {
        expect(true, kind, &remarks.map(|remark| (gold, format!("{answer} {remark}"))));
    }
    let answers =
        [("4", "\\boxed{4}\n#### Summary\nThat is all."), ("east", "Turn 2 times. The answer is\neast.")];
    expect(true, Kind::Math, &answers);
    let no_remarks =
        ["That is wrong.", "But this cannot hold.", "So there are no solutions.", "That gives the"];
    expect(false, Kind::Math, &no_remarks.map(|ending| ("3", format!("We have $x = 3$. {ending}"))));
    expect(true, Kind::Math, &[("\\text{odd}", "We have $f(-1) = -f(1)$. It is odd.")]);
    expect(
        true,
        Kind::Number,
        &[("42", "Let me see. I hope 42 is right."), ("5", "Add 2. If you have 3, you get 5.")],
    );
}

#[test]
fn a_result_is_not_taken_for_a_remark() {
    let results = [
        "She stops at page 42.",
        "It takes 42 steps.",
        "You can seat them in 42 ways.",
        "For this problem I get 42.",
        "Question 2 has 42 parts.",
        "So he is in chapter 42.",
        "(42)",
        "(42 pens in all)",
        "Don has 42 pens.",
        "Practice lasts 42 minutes.",
        "The solution to this problem is 42.",
        "This problem has 42 solutions.",
        r#"{"answer": 42, "steps": 3}"#,
    ];
    expect(true, Kind::Number, &results.map(|result| ("42", format!("There are 7 at first.\n{result}"))));
}

#[test]
fn a_thought_that_is_cut_off_has_no_answer_in_any_tags() {
    let openings = ["<thinking>", "[THINK]", "<|begin_of_thought|>"];
    expect(false, Kind::Number, &openings.map(|tag| ("42", format!("{tag}Perhaps \\boxed{{42}}"))));
}
