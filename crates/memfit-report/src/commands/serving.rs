//! What an answer says of a server that sizes its own cache.

use memfit_device::Size;
use memfit_engine::fit::{FitReport, Limit, Serving};

use crate::text::thousands;

pub fn headline(report: &FitReport, serving: &Serving) -> String {
    let context = thousands(serving.context_tokens);
    let shortfall = Size(report.shortfall_bytes.unwrap_or(0));
    match (report.has_room(), report.limited_by, serving.longest_context_tokens) {
        (true, Some(Limit::Model), _) => {
            format!("Longest context: {context} tokens, which is the model's own limit.")
        }
        (true, Some(Limit::Max), _) => {
            format!("Longest context: {context} tokens, where --max ended the search.")
        }
        (true, Some(_), _) => format!("Longest context: {context} tokens, which fill the KV cache."),
        (true, None, _) => match serving.requests_at_once {
            Some(count) => {
                format!("vLLM starts, with room for {count:.2} requests of {context} tokens at once.")
            }
            None => "vLLM starts.".to_owned(),
        },
        (false, _, Some(longest @ 1..)) => format!(
            "Does not fit. The KV cache is about {shortfall} short of one request of {context} tokens. It holds \
             about {}, so lower --max-model-len.",
            thousands(longest)
        ),
        (false, ..) if serving.weights_bytes.is_none() => format!(
            "Does not fit. vLLM asks for about {shortfall} more than the card has free, so lower \
             --gpu-memory-utilization."
        ),
        (false, ..) => format!(
            "Does not fit. The model leaves no room for a KV cache, and is at least {shortfall} short. Quantise it, \
             or raise --tensor-parallel-size."
        ),
    }
}

pub fn rows(serving: &Serving) -> Vec<(&'static str, String)> {
    let size = |bytes: Option<u64>| bytes.map(|bytes| Size(bytes).to_string());
    let tokens =
        serving.kv_cache_tokens.map_or(String::new(), |tokens| format!(", for {} tokens", thousands(tokens)));
    let longest = serving.longest_context_tokens.map(|longest| match serving.model_context_tokens {
        Some(most) if most > longest => {
            format!("up to about {} tokens, of the model's {}", thousands(longest), thousands(most))
        }
        _ => format!("up to the model's {} tokens", thousands(longest)),
    });
    let at_once = |count| format!("{count:.2} at once, of {} tokens each", thousands(serving.context_tokens));
    let rows = [
        ("Weights", size(serving.weights_bytes)),
        ("Activations", size(serving.activation_bytes)),
        ("CUDA graphs", size(serving.cuda_graph_bytes)),
        ("KV cache", size(serving.kv_cache_bytes).map(|size| size + &tokens)),
        ("Context", longest),
        ("Requests", serving.requests_at_once.map(at_once)),
    ];
    rows.into_iter().filter_map(|(label, value)| Some((label, value?))).collect()
}
