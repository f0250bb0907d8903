// NVRTC's entry points. g++ compiles the kernels, with our hardware.cuh in the place of theirs.
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>

#include "emulator.h"

namespace {

constexpr int SUCCESS = 0, COMPILATION = 6;

struct Program {
  std::map<std::string, std::string> files;
  std::string log, image;
};

std::string edited(std::string source) {
  std::string edit = getenv("EMULATED_EDIT") ?: "";
  size_t arrow = edit.find("=>"), at = source.find(edit.substr(0, arrow));
  return edit.empty() || at == source.npos ? source : source.replace(at, arrow, edit.substr(arrow + 2));
}

std::string content(const std::string& path) { return (std::ostringstream() << std::ifstream(path).rdbuf()).str(); }

}  // namespace

extern "C" {

// An edit is another version, so that it is cached apart.
int nvrtcVersion(int* major, int* minor) {
  const char* edit = getenv("EMULATED_EDIT");
  return *major = 13, *minor = edit ? std::hash<std::string>()(edit) % 1'000'000 + 1 : 0, SUCCESS;
}

constexpr int ARCHITECTURES[] = {75, 80, 86, 89, 90, 100, 120};

int nvrtcGetNumSupportedArchs(int* count) { return *count = std::size(ARCHITECTURES), SUCCESS; }
int nvrtcGetSupportedArchs(int* all) { return memcpy(all, ARCHITECTURES, sizeof ARCHITECTURES), SUCCESS; }

int nvrtcCreateProgram(Program** program, const char* source, const char*, int count, const char** headers,
                       const char** names) {
  *program = new Program{{{"main.cpp", edited(source)}}, "", ""};
  for (int i = 0; i < count; i++) (*program)->files[names[i]] = edited(headers[i]);
  (*program)->files.erase("hardware.cuh");
  return SUCCESS;
}

int nvrtcCompileProgram(Program* program, int count, const char** options) {
  std::string folder = std::filesystem::temp_directory_path() / "kernels-XXXXXX";
  if (!mkdtemp(folder.data())) return COMPILATION;
  for (auto& [name, source] : program->files) std::ofstream(folder + "/" + name) << source;
  // A wide access that is not aligned traps, as it does on a GPU.
  std::string command = "cd '" + folder + "' && g++ -std=c++17 -O1 -shared -fPIC -fvisibility=hidden -fno-gnu-unique "
                        "-fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error "
                        "-I'" SOURCES "' main.cpp -o image 2>log";
  for (int i = 0; i < count; i++) command += strncmp(options[i], "-D", 2) ? "" : std::string(" ") + options[i];
  int status = system(command.c_str());
  std::string image = content(folder + "/image");
  size_t bytes = image.size();
  program->image = std::string((char*)&bytes, sizeof bytes) + image;
  program->log = content(folder + "/log");
  std::filesystem::remove_all(folder);
  return status ? COMPILATION : SUCCESS;
}

int nvrtcGetCUBINSize(Program* program, size_t* bytes) { return *bytes = program->image.size(), SUCCESS; }
int nvrtcGetCUBIN(Program* program, char* to) { return program->image.copy(to, std::string::npos), SUCCESS; }
int nvrtcGetProgramLogSize(Program* program, size_t* bytes) { return *bytes = program->log.size() + 1, SUCCESS; }
int nvrtcGetProgramLog(Program* program, char* to) { return strcpy(to, program->log.c_str()), SUCCESS; }
int nvrtcDestroyProgram(Program** program) { return delete *program, SUCCESS; }
}
