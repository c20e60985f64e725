use super::*;

#[test]
fn a_tree_has_the_top_first_and_each_node_once() {
    let expected = "\
4 hosts, 4 adapters, 4 switches, 8 cables (1 down)

spine1
├─ [1] 4X HDR [3] leaf1
│  │  also [4] 4X HDR DOWN [1] spine2
│  ├─ [1] 4X HDR [1] node1 mlx5_0
│  └─ [2] 4X HDR [1] node2 mlx5_0
└─ [2] 4X HDR [3] leaf2
   │  also [4] 4X HDR [2] spine2
   ├─ [1] 4X HDR [1] node3 mlx5_0
   └─ [2] 4X HDR [1] node4 mlx5_0

spine2
   also [1] 4X HDR DOWN [4] leaf1
   also [2] 4X HDR [4] leaf2
";
    assert_eq!(generate("fat-tree:4").as_tree(&|cable| cable == 3), expected);
}

#[test]
fn a_tree_shows_lids_and_calls_a_nameless_adapter_by_guid() {
    let tree = load(PLAIN).as_tree(&|_| false);
    assert!(tree.contains("├─ [1] 4X EDR [1] alpha HCA-1  LID 4,5\n"), "{tree}");
    assert!(tree.contains("[2] 2X NDR [1] 0x0002c90300000400  \"MT4129 ConnectX7 "), "{tree}");
}

#[test]
fn a_leaf_with_no_hosts_is_not_taken_for_the_top() {
    let mut topology = generate("fat-tree:8");
    let (leaf, spine) = (topology.find_nodes("leaf4")[0], topology.find_nodes("spine1")[0]);
    topology.cables.retain(|cable| {
        let [lower, upper] = cable.ends.map(|end| end.node);
        upper != leaf && (lower != leaf || upper == spine)
    });
    assert_eq!(topology.as_tree(&|_| false).lines().nth(2), Some("spine1"));
}

#[test]
fn a_long_chain_of_switches_is_drawn_in_short_lines() {
    let mut file = "Ca 2 \"s0\"\n".to_owned();
    for n in 1..=10_000 {
        file += &format!("[2] \"s{n}\"[1]\nSwitch 2 \"s{n}\"\n[1] \"s{}\"[2]\n", n - 1);
    }
    let tree = load(file).as_tree(&|_| false);
    assert!((10_000..20_000).contains(&tree.lines().count()));
    assert!(tree.lines().all(|line| line.chars().count() < 80));
}

#[test]
fn graphviz_gets_every_cable_and_escaped_labels() {
    let graph = load(adapters(&["a\"];\\N &lt;", "b"])).as_graphviz(&|cable| cable == 1);
    let expected = r#"graph fabric {
  ranksep=1.2;
  edge [fontsize=9];
  n0 [label="edge", shape=box];
  n1 [label="a\"];\\N &amp;lt;", shape=ellipse];
  n2 [label="b", shape=ellipse];
  n0 -- n1 [taillabel=1, headlabel=1, label="4X HDR"];
  n0 -- n2 [taillabel=2, headlabel=1, label="4X HDR DOWN", color=red, style=dashed];
}
"#;
    assert_eq!(graph, expected);
}
