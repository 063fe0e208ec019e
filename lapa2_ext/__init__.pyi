# The public names. `as` marks each as exported.
from .comparison.compare import compare as compare
from .comparison.report import Comparison as Comparison
from .control.methods import Air as Air
from .control.methods import Contrastive as Contrastive
from .control.methods import Method as Method
from .control.methods import Palette as Palette
from .control.methods import PreAdd as PreAdd
from .control.methods import PrefixTuning as PrefixTuning
from .control.methods import Prompt as Prompt
from .control.schedules import Constant as Constant
from .control.schedules import HeadFloor as HeadFloor
from .control.schedules import LengthAware as LengthAware
from .control.schedules import Reading as Reading
from .control.schedules import RuleBias as RuleBias
from .control.schedules import RuleGain as RuleGain
from .control.schedules import Schedule as Schedule
from .control.schedules import ShareFloor as ShareFloor
from .control.spans import Span as Span
from .engine.chat import Chat as Chat
from .engine.generate import generate as generate
from .engine.result import Result as Result
from .engine.score import Score as Score
from .engine.score import score as score
from .evaluation.evaluate import evaluate as evaluate
from .explanation.explain import explain as explain
from .explanation.explanation import Explanation as Explanation
from .hf.prefix_files import load_prefixes as load_prefixes
from .hf.steer import steer as steer
from .hf.steer import steered as steered
from .ops.attention import biased_attention as biased_attention
from .related.cocon.generate import generate_cocon as generate_cocon
from .related.cocon.generate import load_cocon as load_cocon
from .related.summarization.summarize import summarize as summarize
from .related.transformer_xl.generate import generate_xl as generate_xl
from .related.transformer_xl.generate import load_xl as load_xl

__version__: str
