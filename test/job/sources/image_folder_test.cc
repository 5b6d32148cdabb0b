#include <sys/fsuid.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "test/job/files/scratch.h"
#include "test/job/sources/contents.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;
using ImageFolder = ScratchTest;

// Each file holds the first letter of its name.
void Touch(const Lines& paths) {
  for (const std::string& path : paths) WriteBytes(path, fs::path(path).filename().string().substr(0, 1));
}

absl::Status Open(const std::string& path) { return OpenImageFolder(path).status(); }

// torchvision sorts the paths of a class's folders, so "x-y" comes between "x" and "x/z".
TEST_F(ImageFolder, HasTorchvisionsOrder) {
  Touch({"p/2/z.jpg", "p/2/x/z/a.png", "p/2/x-y/b.JPEG", "p/2/x/c.bmp", "p/2/Z.WebP", "p/10/9.jpg",
         "p/10/10.jpg", "p/a/d.jpg/e.jpg", "p/B/f.jpg"});
  EXPECT_EQ(Contents(OpenImageFolder("p/")),
            (Lines{"p/10/10.jpg 0 1", "p/10/9.jpg 0 9", "p/2/Z.WebP 1 Z", "p/2/z.jpg 1 z", "p/2/x/c.bmp 1 c",
                   "p/2/x-y/b.JPEG 1 b", "p/2/x/z/a.png 1 a", "p/B/f.jpg 2 f", "p/a/d.jpg/e.jpg 3 e"}));
  EXPECT_EQ(OpenImageFolder("p").value()->classes(), (Lines{"10", "2", "B", "a"}));
  EXPECT_EQ(ListClasses("p").value(), (Lines{"10", "2", "B", "a"}));
}

TEST_F(ImageFolder, NamesNeedNotBeUtf8) {
  Touch({"p/caf\xe9/\xff.jpg", "p/caf\xe9/a\n b.jpg", "p/cafe/x.jpg"});
  EXPECT_EQ(Contents(OpenImageFolder("p")),
            (Lines{"p/cafe/x.jpg 0 x", "p/caf\xe9/a\n b.jpg 1 a", "p/caf\xe9/\xff.jpg 1 \xff"}));
}

TEST_F(ImageFolder, LitterIsNeitherClassNorSample) {
  Touch({"p/a/x.jpg", "p/a/._x.jpg", "p/a/.DS_Store", "p/a/Thumbs.db", "p/a/.ipynb_checkpoints/x.jpg",
         "p/a/__MACOSX/x.jpg", "p/a/notes.txt", "p/.ipynb_checkpoints/x.jpg", "p/__MACOSX/a/x.jpg",
         "p/.DS_Store", "p/Thumbs.db", "p/._a.jpg", "p/LICENSE"});
  EXPECT_EQ(Contents(OpenImageFolder("p")), Lines{"p/a/x.jpg 0 x"});
  EXPECT_EQ(ListClasses("p").value(), Lines{"a"});
  EXPECT_EQ(OpenImageFolder("p").value()->DescribeIgnored(), "");
  fs::rename("p", ".hidden");
  EXPECT_EQ(Contents(OpenImageFolder("./.hidden")), Lines{"./.hidden/a/x.jpg 0 x"});
}

TEST_F(ImageFolder, CountsImagesThatItPassesOver) {
  Touch({"p/a/x.jpg", "p/a/y.gif", "p/a/deep/z.HEIC", "p/b.tiff", "p/loose.png"});
  EXPECT_EQ(OpenImageFolder("p").value()->DescribeIgnored(),
            "ignored images in formats other than JPEG, PNG, WebP and BMP: 3, such as p/a/deep/z.HEIC; "
            "images outside the class folders: p/loose.png");
  Touch({"q/a/x.jpg", "q/a/jpg", "q/a/y.JPG_large", "q/a/IMG_1", "q/a/x.json", "q/README"});
  EXPECT_EQ(Contents(OpenImageFolder("q")), Lines{"q/a/x.jpg 0 x"});
  EXPECT_EQ(OpenImageFolder("q").value()->DescribeIgnored(),
            "ignored files that may be images, but lack an image's extension: 3, such as q/a/IMG_1");
}

TEST_F(ImageFolder, EvaluationKeepsTheTrainingLabels) {
  Touch({"val/a/x.jpg", "val/c/y.jpg"});
  EXPECT_EQ(Contents(OpenImageFolder("val", {"a", "b", "c"})), (Lines{"val/a/x.jpg 0 x", "val/c/y.jpg 2 y"}));
  EXPECT_EQ(Contents(OpenImageFolder("val", {"c", "a"})), (Lines{"val/a/x.jpg 1 x", "val/c/y.jpg 0 y"}));
  EXPECT_EQ(OpenImageFolder("val", {"a", "b", "c"}).value()->classes(), (Lines{"a", "b", "c"}));
  EXPECT_TRUE(Refuses(OpenImageFolder("val", {"a", "b"}).status(), {"val/c is not one", "a, b"}));
}

TEST_F(ImageFolder, FollowsLinksButNoLoop) {
  Touch({"p/a/x.jpg", "store/y.jpg", "blob"});
  fs::create_symlink("../store", "p/b");
  fs::create_symlink("../../blob", "p/a/w.jpg");
  fs::create_symlink("../../store", "p/a/more");
  fs::create_symlink(".", "p/a/self");
  fs::create_symlink("..", "p/a/up");
  EXPECT_EQ(Contents(OpenImageFolder("p")),
            (Lines{"p/a/w.jpg 0 b", "p/a/x.jpg 0 x", "p/a/more/y.jpg 0 y", "p/b/y.jpg 1 y"}));
  EXPECT_TRUE(
      Mentions(OpenImageFolder("p").value()->DescribeIgnored(), {"second time: 2, such as p/a/self"}));
}

TEST_F(ImageFolder, NamesWhatIsWrongWithItsFolders) {
  EXPECT_TRUE(Refuses(Open("p"), {"folder p", "No such file"}));
  Touch({"p/x.jpg"});
  EXPECT_TRUE(Refuses(Open("p/x.jpg"), {"p/x.jpg", "Not a directory"}));
  EXPECT_TRUE(Refuses(Open("p"), {"p has no classes", "outside the class folders: p/x.jpg"}));
  EXPECT_EQ(ListClasses("p").status(), Open("p"));
  Touch({"p/a/x.jpg", "p/b/y.gif", "p/b/._y.jpg"});
  EXPECT_TRUE(Refuses(Open("p"), {"class folder p/b is empty", ".webp", "p/b/y.gif"}));
}

TEST_F(ImageFolder, NamesABrokenLinkOrAPipe) {
  Touch({"p/a/x.jpg"});
  for (const char* target : {"nowhere", "link"}) {
    fs::create_symlink(target, "p/a/link");
    EXPECT_TRUE(Refuses(Open("p"), {"cannot follow the link p/a/link"}));
    fs::remove("p/a/link");
  }
  ASSERT_EQ(mkfifo("p/a/pipe", 0600), 0);
  const auto set = OpenImageFolder("p");
  fs::rename("p/a/pipe", "p/a/x.jpg");
  EXPECT_TRUE(Mentions(Contents(set)[0], {"p/a/x.jpg is a pipe"}));
  EXPECT_TRUE(Refuses(Open("p"), {"p/a/x.jpg is a pipe"}));
  EXPECT_TRUE(Refuses(Open("p/a/x.jpg"), {"p/a/x.jpg", "Not a directory"}));
}

TEST_F(ImageFolder, NamesWhatItMayNotRead) {
  Touch({"p/a/x.jpg", "q/a/x.jpg"});
  for (const char* folder : {".", "p", "p/a", "q"}) chmod(folder, 0755);
  chmod("p/a/x.jpg", 0);
  chmod("q/a", 0);
  // Root may read anything, unless it acts as nobody.
  constexpr uid_t kNobody = 65534;
  const int user = setfsuid(geteuid() == 0 ? kNobody : geteuid());
  const bool privileged = setfsuid(-1) == 0;
  const Lines file = Contents(OpenImageFolder("p"));
  const absl::Status folder = Open("q");
  setfsuid(user);
  chmod("q/a", 0755);
  if (privileged) GTEST_SKIP() << "root is the only user";
  EXPECT_TRUE(Mentions(file[0], {"cannot read p/a/x.jpg: Permission denied"}));
  EXPECT_TRUE(Refuses(folder, {"cannot read the folder q/a: Permission denied"}));
}

TEST_F(ImageFolder, RefusesAHugeFileUnread) {
  Touch({"p/a/x.jpg"});
  fs::resize_file("p/a/x.jpg", int64_t{1} << 36);
  std::string file;
  EXPECT_TRUE(Refuses(OpenImageFolder("p").value()->Read(0, file), {"p/a/x.jpg", "at most 1073741824"}));
}

TEST_F(ImageFolder, FingerprintFollowsNamesAndLabelsButNotThePlace) {
  Touch({"p/a/x.jpg", "p/a/y.jpg", "p/b/z.jpg"});
  const uint64_t original = OpenImageFolder("p").value()->Fingerprint();
  fs::rename("p", "q");
  EXPECT_EQ(OpenImageFolder(here() + "/q/").value()->Fingerprint(), original);
  EXPECT_NE(OpenImageFolder("q", {"b", "a"}).value()->Fingerprint(), original);
  fs::rename("q/a/y.jpg", "q/a/y2.jpg");
  EXPECT_NE(OpenImageFolder("q").value()->Fingerprint(), original);
}

TEST_F(ImageFolder, ListsImagesWithoutClasses) {
  Touch({"p/z.jpg", "p/a/x.png", "p/._z.jpg", "p/y.gif", "q/notes.txt"});
  std::string ignored;
  EXPECT_EQ(ListImages("p", &ignored).value(), (Lines{"p/a/x.png", "p/z.jpg"}));
  EXPECT_TRUE(Mentions(ignored, {"p/y.gif"}));
  EXPECT_TRUE(Refuses(ListImages("q").status(), {"q is empty of images"}));
}

}  // namespace
}  // namespace sluice
