import * as parts from "./parts.js";

export function autoscalerPage() {
  return parts.header("Autoscaler");
}
